package libreswan

// Quirks are the ways in which builds of Libreswan behave differently. Nothing outside this package asks for a version.
type Quirks struct {
	// Flushes is set if pluto flushes all SAs and policies when it starts and stops, as 5.x does.
	Flushes bool
	// BlocksOnAddconn is set if pluto reads the output of the addconn that it forks only between requests, as 5.x does.
	// On the long reply to the listen that ends a big config, each of the two would wait for the other for ever.
	BlocksOnAddconn bool
	// UnrouteTakesDown is set if --unroute also ends the connection's SAs and its attempts to come up, as on 5.x.
	UnrouteTakesDown bool
	// IgnoresRouteInFlight is set if pluto accepts --route for a connection that is negotiating, and does nothing, as 5.x does.
	IgnoresRouteInFlight bool
	// RemembersFailedRoute is set if pluto answers "already routed" after a --route that has failed, until an --unroute, as 5.x does.
	RemembersFailedRoute bool
	// RefusesLeftoverLink is set if pluto refuses ipsec-interface= connections when it finds an ipsec1 that it didn't make, as 4.x does.
	RefusesLeftoverLink bool
	// DropsSiblings is set if pluto revives only the connection that owned a lost IKE SA, as 4.x does.
	// It forgets the other connections whose Child SAs, or requests for one, were under that IKE SA.
	DropsSiblings bool
	// Wedges is set if an exchange can lose its timer and block its IKE SA for good, as in 4.6 to 4.15.
	Wedges bool
	// ResolvesHost is set if pluto, and not addconn, works out what left=%defaultroute stands for, as from 5.3 on.
	// An add is then the same whatever the host's addresses are.
	ResolvesHost bool
	// NamesByState is set if a request can name a connection, and so one instance of a template, as "#N" by a state of its own, as on 5.x.
	NamesByState bool
	// ExpandsBraces is set if {a,b} in a config's include line stands for both a and b, as on 4.x.
	ExpandsBraces bool
	// RekeyOption is whack's option for rekeying a Child SA.
	RekeyOption string
}

// Quirks gives those of a version. One that can't be read counts as new.
func (v Version) Quirks() Quirks {
	if !v.before5() {
		return Quirks{
			Flushes: true, BlocksOnAddconn: true, UnrouteTakesDown: true, IgnoresRouteInFlight: true, NamesByState: true,
			RemembersFailedRoute: true, ResolvesHost: v.AtLeast(5, 3), RekeyOption: "--rekey-child",
		}
	}
	return Quirks{RefusesLeftoverLink: true, DropsSiblings: true, Wedges: v.AtLeast(4, 6), ExpandsBraces: true, RekeyOption: "--rekey-ipsec"}
}
