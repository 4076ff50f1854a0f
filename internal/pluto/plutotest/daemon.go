package plutotest

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

// ShuntLifetime is how long pluto lets traffic pass to an opportunistic peer that doesn't answer.
const ShuntLifetime = 30 * time.Second

// These are reply codes that the supervisor takes for any failure.
const codeUnoriented, codeRoute, codeFatal = 22, 25, 36

// A Daemon is the model of one pluto. The caller has its world's lock.
type Daemon struct {
	// Frozen stops it until it is killed.
	Frozen bool
	// Silent keeps it from telling its peers of the SAs that it deletes.
	Silent bool

	world *World
	// five is set for Libreswan 5, which keeps what is asked of a connection while that has no address.
	five bool
	log  pluto.LogListener
	dead chan struct{}

	conns      map[string]*conn
	interfaces map[netip.Addr]string
	bareShunts []xfrm.Selector
	lastSerial int
	lastReqid  uint32
	// answerTime is how long the peer takes to get the Child SA that is being installed.
	answerTime time.Duration
}

// A conn is a loaded connection. A group is one, and so is the connection that pluto makes of its subnet.
type conn struct {
	Definition
	name string
	// member is set for the connection that was made of a group.
	member bool
	// route and up are what was asked, and trapped is set while its trap or shunt is installed.
	oriented, route, up, trapped bool
	// ousted is set if it was to be routed, and another connection had its selector. Libreswan 5 never tries that again.
	ousted    bool
	reqid     uint32
	tunnels   []*tunnel
	exchanges []*exchange
}

// NewDaemon starts a pluto that has loaded nothing yet. The log may be nil.
func (w *World) NewDaemon(log pluto.LogListener) *Daemon {
	w.Daemon = &Daemon{world: w, five: w.Version.Quirks().Flushes, log: log, dead: make(chan struct{}), conns: map[string]*conn{}, lastReqid: 16385}
	return w.Daemon
}

// Kill ends it at once, even in the midst of a request. It does nothing to a nil Daemon.
func (d *Daemon) Kill() {
	if !d.Alive() {
		return
	}
	close(d.dead)
	for _, c := range d.conns {
		for _, t := range c.tunnels {
			for _, child := range t.children {
				d.world.abandon(child)
			}
		}
	}
}

// Alive is false for a nil Daemon too.
func (d *Daemon) Alive() bool {
	if d == nil {
		return false
	}
	select {
	case <-d.dead:
		return false
	default:
		return true
	}
}

// Running reports whether it does its work.
func (d *Daemon) Running() bool { return d.Alive() && !d.Frozen }

// step reports whether the daemon gets to take its next step.
func (d *Daemon) step() bool {
	if d.Running() && d.world.Step != nil {
		d.world.Step()
	}
	return d.Running()
}

func (d *Daemon) put(p xfrm.Policy) {
	if d.step() {
		_ = d.world.Kernel.Put(p) // the kernel refuses pluto nothing
	}
}

func (d *Daemon) remove(selector xfrm.Selector, dir xfrm.Dir) {
	if d.step() {
		_ = d.world.Kernel.DeletePolicy(xfrm.Key{Selector: selector, Dir: dir}) // the kernel refuses pluto nothing
	}
}

// later runs f with the world's lock, unless the daemon has stopped by then.
func (d *Daemon) later(delay time.Duration, f func()) {
	time.AfterFunc(delay, func() {
		d.world.Lock()
		defer d.world.Unlock()
		if d.Running() {
			f()
		}
	})
}

// LoadConfig does what the addconn does that pluto forks. It returns the sections whose start was held back.
func (d *Daemon) LoadConfig(config map[string]Definition, launch pluto.Launch) (held []string) {
	autos, sections := map[string]libreswan.Auto{}, slices.Sorted(maps.Keys(config))
	for _, name := range sections {
		definition := d.world.Resolve(config[name])
		switch treatment := launch.Treatment(name); {
		case treatment == pluto.Withhold:
			continue
		case treatment == pluto.HoldStart && definition.Auto == libreswan.AutoStart:
			held = append(held, name)
		case treatment != pluto.OnlyLoad:
			autos[name] = definition.Auto
		}
		d.Add(name, definition, true)
		d.applyAuto(name, autos[name])
	}
	d.Listen()
	for _, name := range sections {
		if !d.five && autos[name] == libreswan.AutoRoute {
			d.Route(name)
		} else if !d.five && autos[name] == libreswan.AutoStart {
			d.Initiate(name, netip.Addr{})
		}
	}
	return held
}

// applyAuto is for Libreswan 5, where auto= travels in the add.
func (d *Daemon) applyAuto(name string, auto libreswan.Auto) {
	if d.five {
		for _, c := range d.reach(name) {
			c.route, c.up = auto == libreswan.AutoRoute, auto == libreswan.AutoStart
			d.resume(c)
		}
	}
}

func (d *Daemon) sorted() []*conn {
	var all []*conn
	for _, name := range slices.Sorted(maps.Keys(d.conns)) {
		all = append(all, d.conns[name])
	}
	return all
}

// reach lists the connections that a request for name acts on.
func (d *Daemon) reach(name string) (reached []*conn) {
	c := d.conns[name]
	if c == nil {
		return nil
	}
	if member := d.conns[c.memberName()]; member != nil {
		return []*conn{c, member}
	}
	return []*conn{c}
}

func (c *conn) memberName() string { return c.name + "#" + c.RemoteSubnet.String() }

func (c *conn) isGroup() bool { return c.Kind == Group && !c.member }

// Definition is the one that is loaded under a name.
func (d *Daemon) Definition(name string) (definition Definition, loaded bool) {
	if c := d.conns[name]; c != nil {
		return c.Definition, true
	}
	return definition, false
}

// Oriented reports whether a connection is loaded, and pluto has its address.
func (d *Daemon) Oriented(name string) bool { return d.conns[name] != nil && d.conns[name].oriented }

// HasTunnel reports whether pluto has one for a connection, or for what it has made of that.
func (d *Daemon) HasTunnel(name string) bool {
	return slices.ContainsFunc(d.reach(name), (*conn).isTunnelled)
}

// Add loads a connection. Only addconn's add replaces one of the same name.
func (d *Daemon) Add(name string, definition Definition, replace bool) whack.Reply {
	if d.conns[name] != nil && !replace {
		return whack.Line(whack.CodeDuplicateName, "attempt to redefine connection")
	}
	d.Delete(name)
	if definition.Faulty {
		return whack.Line(codeFatal, `"`+name+`": failed to add connection: ESP encryption algorithm 'nonsense' is not recognized`)
	}
	d.conns[name] = &conn{Definition: definition, name: name, oriented: d.interfaces[definition.Local] != "", reqid: d.nextReqid()}
	return whack.Line(whack.CodeLog, `"`+name+`": added IKEv2 connection`)
}

func (d *Daemon) nextReqid() uint32 {
	d.lastReqid += 4
	return d.lastReqid
}

var unknownName = whack.Line(whack.CodeUnknownName, "no connection of that name")

// Delete removes a connection with its tunnels and its trap.
func (d *Daemon) Delete(name string) whack.Reply {
	for _, c := range d.reach(name) {
		d.release(c)
		delete(d.conns, c.name)
	}
	return ""
}

// release ends a connection's tunnels, and leaves no trap.
func (d *Daemon) release(c *conn) {
	c.route = false
	d.takeDown(c)
	c.route = false // Libreswan 4 has routed it again, if it had a tunnel
	d.settle(c)
}

// Route installs a connection's trap or shunt.
func (d *Daemon) Route(name string) whack.Reply {
	if d.conns[name] == nil {
		return unknownName
	}
	if !d.conns[name].oriented {
		return whack.Line(codeUnoriented, "we cannot identify ourselves with either end of this connection")
	}
	if d.five && d.conns[name].ousted {
		return whack.Line(whack.CodeLog, "connection is already routed")
	}
	d.conns[name].ousted = false
	for _, c := range d.reach(name) {
		// Libreswan 5 says that it has marked such a connection for routing, and forgets.
		if inFlight := c.Kind == Tunnel && len(c.exchanges) > 0; !d.five || !inFlight {
			c.route = true
			d.settle(c)
		}
	}
	if d.conns[name].ousted {
		return whack.Line(codeRoute, "could not route")
	}
	return ""
}

// Unroute removes that again. Libreswan 4.10 crashes over a connection that has a tunnel.
func (d *Daemon) Unroute(name string) whack.Reply {
	if d.conns[name] == nil {
		return unknownName
	}
	for _, c := range d.reach(name) {
		if !d.five && c.tunnelAt(c.Selector()) != nil {
			d.Kill()
			return ""
		}
		c.route, c.ousted = false, false
		if d.five {
			d.takeDown(c)
		}
		d.settle(c)
	}
	return ""
}

// Initiate has pluto keep a connection up. A template needs a host.
func (d *Daemon) Initiate(name string, host netip.Addr) whack.Reply {
	c := d.conns[name]
	switch {
	case c == nil:
		return unknownName
	case !c.oriented:
		return whack.Line(codeUnoriented, "we cannot identify ourselves with either end of this connection")
	case c.Kind == Tunnel:
		c.up = true
		d.negotiate(c, c.Peer, true)
	case c.Kind == Template && host.IsValid():
		d.negotiate(c, host, true)
	default:
		return whack.Line(codeUnoriented, "cannot initiate that connection")
	}
	return ""
}

// Down ends a connection's tunnels and its attempts to come up.
func (d *Daemon) Down(name string) whack.Reply {
	if d.conns[name] == nil {
		return unknownName
	}
	if d.Silent && d.world.Version.AtLeast(5, 0) { // which tells the peer all the same
		d.Silent = false
		defer func() { d.Silent = true }()
	}
	for _, c := range d.reach(name) {
		d.takeDown(c)
	}
	return ""
}

// downInstance ends the instance of a template that has the state "#N".
func (d *Daemon) downInstance(state string) whack.Reply {
	for _, st := range d.states() {
		if fmt.Sprint("#", st.Serial) != state {
			continue
		}
		c := d.conns[st.Name]
		c.exchanges = slices.DeleteFunc(c.exchanges, func(x *exchange) bool { return x.peer == st.Instance })
		if t := c.tunnelAt(c.selectorWith(st.Instance)); t != nil {
			d.end(c, t)
		}
		return ""
	}
	return unknownName
}

func (d *Daemon) takeDown(c *conn) {
	c.up, c.exchanges = false, nil
	for _, t := range slices.Clone(c.tunnels) {
		d.end(c, t)
	}
	d.settle(c)
}

// Listen takes on the host's addresses, and drops the connections of those that are away.
func (d *Daemon) Listen() whack.Reply {
	d.interfaces = d.world.Devices()
	for _, c := range d.sorted() {
		switch has := d.interfaces[c.Local] != ""; {
		case has && !c.oriented:
			c.oriented = true
			if d.five {
				d.resume(c)
			}
		case !has && c.oriented:
			// Libreswan 5 forgets the trap, and leaves it in the kernel. Both versions go on listing the connection as to be up.
			up := c.up
			if d.five && !c.member || c.isGroup() {
				d.takeDown(c)
			} else {
				d.release(c)
			}
			c.oriented, c.trapped, c.ousted, c.up = false, false, false, up
		}
	}
	// Pluto reads the files of the groups that it can orient.
	for _, c := range d.sorted() {
		if member := d.conns[c.memberName()]; c.isGroup() && !c.oriented {
			delete(d.conns, c.memberName())
		} else if c.isGroup() && member == nil {
			member = &conn{Definition: c.Definition, name: c.memberName(), member: true, oriented: true, route: c.route}
			d.conns[member.name] = member
			d.settle(member)
		}
	}
	return ""
}

// resume does what has been asked of a connection.
func (d *Daemon) resume(c *conn) {
	d.settle(c)
	if c.up && c.oriented {
		d.negotiate(c, c.Peer, true)
	}
}

// priority is pluto's for a connection that is neither an instance nor opportunistic. No history depends on how those differ.
func priority(s xfrm.Selector) uint32 { return 1<<20 + whack.Width(s) + 1 }

// keysOf gives those of a tunnel's policies, in the order in which pluto installs them.
func keysOf(selector xfrm.Selector) []xfrm.Key {
	inbound := xfrmtest.Reverse(selector)
	return []xfrm.Key{{Selector: inbound, Dir: xfrm.In}, {Selector: inbound, Dir: xfrm.Forward}, {Selector: selector, Dir: xfrm.Out}}
}

// rival finds another connection with the same subnets, of which something holds.
func (d *Daemon) rival(c *conn, holds func(*conn) bool) *conn {
	for _, other := range d.conns {
		if other != c && c.Kind == Tunnel && other.Selector() == c.Selector() && holds(other) {
			return other
		}
	}
	return nil
}

func (c *conn) isTrapped() bool   { return c.trapped }
func (c *conn) isTunnelled() bool { return len(c.tunnels) > 0 }

// mayTrap is false if another connection has the selector. For Libreswan 5 it is enough that one is negotiating.
func (d *Daemon) mayTrap(c *conn) bool {
	return d.rival(c, func(other *conn) bool {
		return other.trapped || other.isTunnelled() || d.five && len(other.exchanges) > 0
	}) == nil
}

// mayEstablish is false if another connection has the selector. Libreswan 5 lets a tunnel take the place of a trap.
func (d *Daemon) mayEstablish(c *conn) bool {
	return d.rival(c, (*conn).isTunnelled) == nil && (d.five || d.rival(c, (*conn).isTrapped) == nil)
}

// settle installs or removes a connection's trap or shunt, unless a tunnel is in its place.
func (d *Daemon) settle(c *conn) {
	own := c.Selector()
	wanted := c.route && c.oriented && !c.isGroup() && !c.ousted
	if c.tunnelAt(own) != nil || wanted == c.trapped {
		return
	}
	if wanted && !d.mayTrap(c) {
		c.route, c.ousted = d.five, true
		return
	}
	c.trapped = wanted
	if d.rival(c, (*conn).isTunnelled) != nil {
		return
	}
	for _, policy := range d.shuntOf(c) {
		if wanted {
			d.put(policy)
		} else {
			d.remove(policy.Selector, policy.Dir)
		}
	}
}

// shuntOf gives the three policies of a passthrough, or else the one of a trap.
func (d *Daemon) shuntOf(c *conn) (policies []xfrm.Policy) {
	own := c.Selector()
	if c.Kind == Passthrough {
		keys := keysOf(own)
		for _, key := range append(keys[2:], keys[:2]...) { // unlike a tunnel's, the outbound one comes first
			policies = append(policies, xfrm.Policy{Key: key, Priority: priority(own), Lifetime: xfrm.Unlimited})
		}
		return policies
	}
	unspecified := netip.PrefixFrom(own.Dst.Addr(), 0).Masked().Addr()
	template := xfrm.Template{Src: unspecified, Dst: unspecified, Proto: esp}
	if d.world.Version.AtLeast(5, 4) {
		template.Reqid = c.reqid - 1 // the number that those of its SAs are counted from
	}
	return []xfrm.Policy{{Key: xfrm.Key{Selector: own, Dir: xfrm.Out}, Priority: priority(own), Templates: []xfrm.Template{template}, Lifetime: xfrm.Unlimited}}
}

// Shutdown removes all that pluto has installed, and ends it.
func (d *Daemon) Shutdown() {
	for _, c := range d.sorted() {
		d.Delete(c.name)
	}
	for _, shunt := range d.bareShunts {
		d.remove(shunt, xfrm.Out)
	}
	d.Kill()
}
