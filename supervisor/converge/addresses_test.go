package converge

import (
	"net/netip"
	"strings"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

var (
	first = netip.MustParseAddr("192.0.2.1")
	peer  = netip.MustParseAddr("192.0.2.2")
	late  = netip.MustParseAddr("192.0.2.101")
)

type devices = map[netip.Addr]string

func TestListenOnlyWhenNothingIsLost(t *testing.T) {
	loaded := whack.Connection{Name: "c", Local: whack.End{Host: first}, Remote: whack.End{Host: peer}}
	routed, trying, unreadable := loaded, loaded, whack.Connection{Name: "c", Routed: true}
	routed.Routed, trying.Up = true, true
	negotiating := []whack.State{{Name: "c"}}
	roamed := []whack.State{{Name: "other", SAs: []xfrm.SAID{{Dst: peer}, {Dst: first}}}}
	for name, tt := range map[string]struct {
		host   devices
		c      whack.Connection
		states []whack.State
		harm   string
	}{
		"all is there":              {devices{first: "eth0"}, routed, roamed, ""},
		"a trap's address is away":  {devices{}, routed, nil, "192.0.2.1 is away"},
		"it has moved":              {devices{first: "eth1"}, routed, nil, "has moved from eth0 to eth1"},
		"pluto keeps trying":        {devices{}, trying, nil, "192.0.2.1 is away"},
		"a responder has a state":   {devices{}, loaded, negotiating, "192.0.2.1 is away"},
		"it is merely loaded":       {devices{}, loaded, nil, ""},
		"an SA has roamed there":    {devices{}, loaded, roamed, `"other"`},
		"the peer's address is our": {devices{first: "eth0", peer: "eth0"}, routed, nil, "now this host's"},
		"its address is unreadable": {devices{}, unreadable, nil, "may be away"},
	} {
		facts := Host{host: tt.host, pluto: devices{first: "eth0"}}
		if harm := facts.harmOfListening([]whack.Connection{tt.c}, tt.states); !strings.Contains(harm, tt.harm) || (harm == "") != (tt.harm == "") {
			t.Errorf("%s: have %q", name, harm)
		}
	}
}

func TestOnlyANewAddressOfAWaitingConnectionCounts(t *testing.T) {
	waiting := []whack.Connection{{Name: "late", Unoriented: true, Local: whack.End{Host: peer}, Remote: whack.End{Host: late}}}
	var facts Host
	facts.NotePluto([]xfrm.Address{{Device: "eth0", Addr: first}})
	step := func(what string, host devices, want bool) {
		t.Helper()
		facts.NoteHost(host)
		name, _ := facts.waiter(waiting)
		mentioned := facts.MentionedBy(whack.Request{Bytes: late.AsSlice()})
		if (name != "") != want || mentioned.IsValid() != want {
			t.Errorf("%s: %q waits, and a request mentions %v", what, name, mentioned)
		}
	}
	step("another address comes", devices{first: "eth0", late.Next(): "eth0"}, false)
	step("its own comes", devices{first: "eth0", late: "eth0"}, true)
	facts.NoteListen()
	step("pluto was told, and did not take it", devices{late: "eth0"}, false)
	step("it goes", devices{}, false)
	step("it comes again", devices{late: "eth0"}, true)
}

func TestOnlyAnotherAddressOfThisHostMovesAConnection(t *testing.T) {
	naming := func(addrs ...netip.Addr) (r whack.Request) {
		for _, addr := range addrs {
			r.Bytes = append(r.Bytes, addr.AsSlice()...)
		}
		return r
	}
	unresolved := whack.Connection{Unoriented: true, Remote: whack.End{Host: peer}}
	fixed := whack.Connection{Local: whack.End{Host: first}, Remote: whack.End{Host: peer}}
	for name, tt := range map[string]struct {
		c          whack.Connection
		definition whack.Request
		moves      bool
	}{
		"the default route has come":      {unresolved, naming(late, peer), true},
		"there is still none":             {unresolved, naming(peer), false},
		"it leads over another address":   {fixed, naming(late, peer), true},
		"the address is fixed":            {fixed, naming(first, peer), false},
		"its subnet has a host's address": {fixed, naming(first, peer, late), false},
	} {
		if host := (Host{host: devices{late: "eth0"}}); host.Moves(tt.c, tt.definition) != tt.moves {
			t.Errorf("%s: want %v", name, tt.moves)
		}
	}
}
