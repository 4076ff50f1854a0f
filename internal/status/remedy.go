package status

import (
	"os"
	"strings"
	"sync"

	"pluto-supervisor/internal/whack"
)

// This file says what to do about things, in the words that fit the host.

const stockUnit = "ipsec.service"

// OwnUnit is Libreswan's unit if this process is its main one, and otherwise empty. What systemctl does to another unit is not known.
var OwnUnit = sync.OnceValue(func() string {
	if os.Getenv("NOTIFY_SOCKET") != "" && IsInStockUnit("self") {
		return stockUnit
	}
	return ""
})

// IsInStockUnit reports whether a process belongs to Libreswan's unit.
func IsInStockUnit(pid string) bool {
	groups, _ := os.ReadFile("/proc/" + pid + "/cgroup")
	return strings.Contains(string(groups), "/"+stockUnit+"\n")
}

// Command gives, in quotes, the command for "reload" or "restart" on a host where the supervisor has that unit.
func Command(verb, unit string) string {
	if unit == stockUnit {
		return `"systemctl ` + verb + ` ipsec"`
	}
	return `"pluto-supervisor ` + verb + `"`
}

// explanations have each reason in a few words, and what to do about it. RELOAD stands for the command.
var explanations = map[whack.Reason]struct{ words, remedy string }{
	whack.Authentication: {"authentication failed",
		"Check that there is a key for these identities. Compare it, leftid=, rightid= and authby= with the peer's. With certificates, check that the peer trusts ours. Only its log says why not: strongSwan also refuses a second IKE SA if it has unique=keep."},
	whack.Proposals: {"no common proposal",
		"Compare ike=, esp=, pfs= and the version of IKE with the peer's, and after an edit run RELOAD. A peer that has no connection for this host's address answers the same. The responder's log tells which."},
	whack.Selectors: {"subnets not accepted",
		"Make the subnets, protocols and ports mirror the peer's, and after an edit run RELOAD. Pluto refuses a peer that narrows them, unless narrowing=yes. If they do mirror, compare pfs=."},
	whack.Certificate: {"certificate not accepted",
		`Check with "certutil -L -d sql:/var/lib/ipsec/nss" that our certificate and the peer's CA are there and have not expired, and check the clock.`},
	whack.NoAnswer: {"the peer doesn't answer",
		"Check the peer's address, that its IKE daemon runs and knows this address, and that UDP ports 500 and 4500 are open both ways."},
	whack.NoAnswerOn4500: {"no answer on port 4500",
		"The peer answered on UDP port 500. Open UDP port 4500 both ways, and forward it at any NAT. If it is open, the path may drop fragments."},
	whack.NoLocalAddress: {"no local address",
		"This host has the address of neither left= nor right=. Add it, and the connection follows by itself; or correct the section and run RELOAD."},
	whack.NameNotResolved: {"name not resolved",
		"Check the peer's name and this host's resolver. Pluto tries again by itself."},
	whack.RejectedAtLoad: {"rejected at load",
		"Mend what pluto's line names, and run RELOAD, or declare the connection again."},
	whack.PeerRefused: {"the peer refused the Child SA",
		"The peer accepts our identity, and doesn't say why it makes no Child SA. Its log does: often its kernel has refused the SA."},
	whack.KernelRefused: {"the kernel refused it",
		`If pluto's line names another connection, the two have the same subnets: change one. Otherwise run "pluto-supervisor doctor".`},
}

// InWords gives a reason in a few words. It also copes with the reasons of a later release.
func InWords(reason whack.Reason) string {
	if e, known := explanations[reason]; known {
		return e.words
	}
	return string(reason)
}

// remedies lists what to do about a connection.
func (c Connection) remedies(unit string) (all []string) {
	if remedy := explanations[c.Reason()].remedy; remedy != "" {
		all = append(all, strings.ReplaceAll(remedy, "RELOAD", Command("reload", unit)))
	}
	lacksAnEnd := c.Reason() == whack.NoLocalAddress || c.Reason() == whack.NameNotResolved || c.Reason() == whack.RejectedAtLoad
	switch {
	case !c.Leaking:
	case c.Traffic == Passthrough:
		all = append(all, `A passthrough policy outranks the connection's. "ip xfrm policy" shows it.`)
	case lacksAnEnd:
		all = append(all, "Its packets leave unprotected until then, since pluto has never said which they are.")
	default:
		all = append(all, "A connection that is only loaded is closed from its first tunnel on. To close it before, give it auto=ondemand or auto=start and run "+Command("reload", unit)+".")
	}
	switch {
	case !c.SilentSince.IsZero():
		all = append(all, "The peer may have dropped the old SAs, unless this traffic only ever goes one way. Check that the peer is up.")
	case c.AwaitsPeer:
		all = append(all, "Nothing: its traffic stays on the old SAs until the peer connects again, or --keep-for ends.")
	case c.State == Bridged && c.Reason() != "":
		all = append(all, "Its traffic is on the old SAs meanwhile, until the peer drops them or --keep-for ends.")
	case c.State == Suspended:
		all = append(all, `When it is to work again, run "pluto-supervisor resume" with its name.`)
	case c.State == Fenced:
		all = append(all, `If this gateway is still to serve it, route or initiate it, or run "pluto-supervisor restart".`)
	}
	return all
}
