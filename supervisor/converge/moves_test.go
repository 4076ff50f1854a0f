package converge

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
)

var (
	branch    = NamedPeer{"branch.example.test", peer}
	elsewhere = netip.MustParseAddr("192.0.2.99")
)

// namedRig has a peer whose name gives those addresses.
func namedRig(t *testing.T, answer ...netip.Addr) *rig {
	r := newRig(t, "5.2")
	r.conn.Remote.Name = branch.Name
	r.facts.Lookups = map[NamedPeer][]netip.Addr{branch: answer}
	return r
}

// carry has the tunnel send and receive that many bytes a second, and lists the kinds of actions meanwhile.
func (r *rig) carry(seconds int, sent, received uint64) (did []string) {
	o := r.facts.Found.Connections["c"]
	if o.Usage == nil {
		o.Usage = []bridge.Usage{{}, {Inbound: true}}
	}
	for range seconds {
		o.Usage[0].Bytes += sent
		o.Usage[1].Bytes += received
		r.run(time.Second)
		for _, a := range r.last.Actions {
			did = append(did, string(a.Op))
		}
	}
	return did
}

func TestAPeerWithoutATunnelIsFollowed(t *testing.T) {
	r := namedRig(t, elsewhere)
	r.entry.Up, r.entry.Route = intent.Yes, intent.Yes
	r.conn.Up, r.conn.Routed = true, true
	r.want("moved", r.run(time.Second), "load after 0s")
	r.conn.Remote.Host, r.conn.Up, r.conn.Routed = elsewhere, false, false
	r.want("defined anew", r.run(time.Second), "route after 0s", "initiate after 0s")
}

func TestALoadThatDoesNotMoveThePeerIsRepeatedLessAndLess(t *testing.T) {
	r := namedRig(t, elsewhere)
	r.want("the resolvers disagree", r.run(time.Minute), "load after 0s", "load after 5s", "load after 15s", "load after 35s")
}

func TestANameThatHasNotMovedChangesNothing(t *testing.T) {
	for what, answer := range map[string][]netip.Addr{"no answer": nil, "one address more": {elsewhere, peer}, "our own address": {first}} {
		r := namedRig(t, answer...)
		r.want(what, r.run(time.Minute))
		if len(r.last.Lookups) != 1 {
			t.Errorf("%s: the lookups are %v", what, r.last.Lookups)
		}
	}
}

func TestWhacksArgumentsNameThePeer(t *testing.T) {
	c := whack.Connection{Local: whack.End{Host: first}, Remote: whack.End{Host: peer}}
	for args, want := range map[string]string{
		"--host " + first.String() + " --to --host b.test": "b.test",
		"--host=b.test --to --host %defaultroute":          "b.test",
		"--host a.test --to --host b.test":                 "b.test",
		"--host a.test --to --host " + peer.String():       "",
		"--host " + peer.String() + " --to --host a.test":  "",
	} {
		if have, _ := namedPeerOf(intent.Entry{Recording: intent.Recording{Args: strings.Fields(args)}}, c); have.Name != want {
			t.Errorf("%s: have %q", args, have.Name)
		}
	}
}

func TestATunnelThatWorksIsLeftAlone(t *testing.T) {
	r := namedRig(t, elsewhere)
	r.establish()
	r.want("idle", r.carry(60, 0, 0))
	r.want("busy", r.carry(60, 100, 100))
	if len(r.last.Lookups) > 0 {
		t.Errorf("the lookups are %v", r.last.Lookups)
	}
	r.facts.States = append(r.facts.States, whack.State{Serial: 1, Name: "c", Phase: "ESTABLISHED_IKE_SA", Retransmitting: true})
	r.want("only IKE is lost", r.carry(60, 100, 100))
}

func TestASilentTunnelIsAskedBeforeItIsGivenUp(t *testing.T) {
	r := namedRig(t, elsewhere)
	r.establish()
	r.want("silent", r.carry(11, 100, 0), "rekey")
	r.want("the rekey is answered", r.carry(3, 100, 0))
	r.facts.States = append(r.facts.States, whack.State{Serial: 1, Name: "c", Phase: "ESTABLISHED_IKE_SA", Retransmitting: true})
	r.want("unanswered", r.carry(10, 100, 0))
	r.want("for too long", r.carry(1, 100, 0), "load")
}

func TestAMoveRestartsPlutoOnlyIfItMustAndNotTwiceInARow(t *testing.T) {
	now := time.Now()
	for name, tt := range map[string]struct {
		obstacle     string
		sinceRestart time.Duration
		want         status.Action
	}{
		"nothing is in the way": {"", 0, status.ActionLoad},
		"routes would go":       {"routes", restartInterval, status.ActionRestart},
		"and it is too soon":    {"routes", restartInterval - time.Second, ""},
	} {
		have, err := New(Options{LastRestart: now.Add(-tt.sinceRestart)}).ConfirmMove(Action{Op: status.ActionLoad}, tt.obstacle, now)
		if have.Op != tt.want || (err != nil) != (tt.want == "") {
			t.Errorf("%s: have %+v, %v", name, have, err)
		}
	}
}
