package converge

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
)

// A rig is a planner for a pluto that is past its recovery, with the one connection "c". The facts change only when the test says so.
type rig struct {
	t       *testing.T
	planner *Planner
	now     time.Time
	entry   intent.Entry
	conn    whack.Connection
	sibling whack.Connection
	facts   Facts
	// refusal is pluto's answer to each action.
	refusal error
	last    Plan
}

func newRig(t *testing.T, version libreswan.Version) *rig {
	r := &rig{
		t: t, now: time.Now(), entry: intent.Entry{Name: "c", Origin: intent.FromWhack},
		planner: New(Options{Quirks: version.Quirks(), Repair: true, WedgePatience: 20 * time.Second}),
		conn:    whack.Connection{Name: "c", Parsed: true, Local: whack.End{Host: first}, Remote: whack.End{Host: peer}},
		sibling: whack.Connection{Name: "sibling", Parsed: true, Local: whack.End{Host: first}, Remote: whack.End{Host: peer}},
	}
	r.run(time.Second)
	return r
}

func (r *rig) establish() {
	r.facts.States = []whack.State{{Serial: 2, Name: "c", Parent: 1, Phase: "ESTABLISHED_CHILD_SA", SAs: []xfrm.SAID{{SPI: 20, Dst: peer}, {SPI: 21, Dst: first}}}}
	r.facts.Found.Connections = map[string]*bridge.Observation{"c": {Policy: true, Peers: []bridge.Peering{{Name: "c", Local: first, Peer: peer}}}}
}

// run polls each second, carries out all actions, and lists them.
func (r *rig) run(d time.Duration) (did []string) {
	for began := r.now; r.now.Sub(began) < d; r.now = r.now.Add(time.Second) {
		r.facts.Poll++
		r.facts.Time, r.facts.Loaded = r.now, whack.NewLoaded([]whack.Connection{r.conn, r.sibling})
		r.last = r.planner.Plan(Intent{Entries: []intent.Entry{r.entry}}, r.facts, r.now)
		r.facts.News = News{}
		for _, a := range r.last.Actions {
			did = append(did, fmt.Sprintf("%s after %v", a.Op, r.now.Sub(began)))
			r.planner.Took(a, r.now, r.refusal)
		}
	}
	return did
}

func (r *rig) want(when string, did []string, want ...string) {
	r.t.Helper()
	if !slices.Equal(did, want) {
		r.t.Errorf("%s: have %q; want %q", when, did, want)
	}
}

func TestARefusedActionIsRepeatedLessAndLess(t *testing.T) {
	r := newRig(t, "4.10")
	r.entry.Route, r.refusal = intent.Yes, errors.New("route already in use")
	r.want("refused", r.run(time.Minute), "route after 0s", "route after 5s", "route after 15s", "route after 35s")
	if lack := r.last.Lacks["c"]; !errors.Is(lack.Refusal, r.refusal) {
		t.Errorf("meanwhile it lacks %+v", lack)
	}
	if hourly := len(r.run(time.Hour)); hourly > 14 {
		t.Errorf("%d more tries in an hour", hourly)
	}
}

func TestAResumeGetsToLoadItsConnectionBeforeAnyRepair(t *testing.T) {
	for resuming, want := range map[bool]string{false: "load after 0s", true: "load after 2s"} {
		r := newRig(t, "5.2")
		r.entry = intent.Entry{Name: "missing", Origin: intent.FromConfig, Auto: libreswan.AutoStart, Resuming: resuming}
		if did := r.run(3 * time.Second); len(did) == 0 || did[0] != want {
			t.Errorf("resuming: %v: did %q; want %q first", resuming, did, want)
		}
	}
}

func TestARouteIsRepeatedAsSoonAsAnotherConnectionLeavesItsSubnets(t *testing.T) {
	for version, want := range map[libreswan.Version][]string{
		"4.10": {"route after 0s", "route after 5s"},
		"5.2":  {"route after 0s", "unroute after 1s", "route after 1s"},
	} {
		r := newRig(t, version)
		r.entry.Route, r.sibling.Routed = intent.Yes, true
		r.want("while the other has them", r.run(time.Minute), "route after 0s", "route after 5s", "route after 15s", "route after 35s")
		r.sibling.Routed = false
		r.want(string(version)+", once they are free", r.run(6*time.Second), want...)
		if hourly := len(r.run(time.Hour)); hourly > 2*18 {
			t.Errorf("%s: %d more actions in an hour without a trap", version, hourly)
		}
	}
}

func TestARouteThatBroughtNoTrapCostsNoIKESA(t *testing.T) {
	r := newRig(t, "5.2")
	r.entry.Route = intent.Yes
	r.facts.States = []whack.State{{Serial: 1, Name: "c", Phase: "ESTABLISHED_IKE_SA"}}
	r.want("with an IKE SA", r.run(10*time.Second), "route after 0s", "route after 5s")
}

func TestWithoutRepairsAnUnmetIntentIsOnlyShown(t *testing.T) {
	r := newRig(t, "4.10")
	r.planner.options.Repair, r.entry.Route = false, intent.Yes
	r.want("not routed", r.run(time.Hour))
	if len(r.last.Lacks) != 1 || !r.last.Next.IsZero() {
		t.Errorf("have %+v", r.last)
	}
}

func TestAConnectionIsRoutedAndStartedWhenItsAddressComes(t *testing.T) {
	r := newRig(t, "4.10")
	r.entry.Route, r.entry.Up, r.conn.Unoriented = intent.Yes, intent.Yes, true
	r.want("without the address", r.run(time.Hour))
	r.conn.Unoriented = false
	r.want("with it", r.run(time.Second), "route after 0s", "initiate after 0s")
	r.conn.Routed, r.conn.Up, r.facts.States = true, true, []whack.State{{Serial: 1, Name: "c", Phase: "STATE_V2_PARENT_I1", Retransmitting: true}}
	r.want("while pluto retries by itself", r.run(time.Hour))
}

func TestAConnectionThatItsPeerBroughtUpFirstIsInitiatedWhenThatTunnelEnds(t *testing.T) {
	for name, tt := range map[string]struct {
		up   intent.Choice
		want []string
	}{
		"meant to be up": {intent.Yes, []string{"initiate after 0s"}},
		"only loaded":    {"", nil},
	} {
		r := newRig(t, "5.2")
		r.planner, r.facts.Poll = New(Options{Quirks: r.planner.options.Quirks}), 0 // a recovery needs no leave to repair
		r.entry.Up, r.entry.Peers = tt.up, []netip.Addr{peer}
		r.establish()
		r.want(name+", with the peer's tunnel", r.run(time.Hour))
		if r.planner.Owes("c") {
			t.Errorf("%s: a connection that is up is owed", name)
		}
		r.facts.States, r.facts.Found.Connections = nil, nil
		r.want(name+", without it", r.run(time.Hour), tt.want...)
	}
}

func TestOnlyLibreswan4IsRemindedOfAConnectionThatItHasForgotten(t *testing.T) {
	for name, tt := range map[string]struct {
		version libreswan.Version
		givesUp bool
		want    []string
	}{
		"4.10":                    {"4.10", false, []string{"initiate after 6m0s"}},
		"4.10 with keyingtries=1": {"4.10", true, nil},
		"5.2, which revives it":   {"5.2", false, nil},
	} {
		r := newRig(t, tt.version)
		r.entry.Up, r.conn.Up, r.conn.GivesUp = intent.Yes, true, tt.givesUp
		r.want(name, r.run(forgottenAfter+time.Second), tt.want...)
	}
}

func TestAChildSAWithoutItsIKESAIsNegotiatedAgain(t *testing.T) {
	r := newRig(t, "4.10")
	r.entry.Up, r.conn.Up = intent.Yes, true
	r.establish()
	r.want("orphaned", r.run(time.Second), "down after 0s")
	// The session plans again from the same facts when other connections' initiates have had to wait.
	if again := r.planner.Plan(Intent{Entries: []intent.Entry{r.entry}}, r.facts, r.now); len(again.Actions) > 0 {
		t.Errorf("from facts that are older than the down: %+v", again.Actions)
	}
	r.conn.Up, r.facts.States, r.facts.Found = false, nil, bridge.Findings{}
	r.want("taken down", r.run(time.Second), "initiate after 0s")
}

// Pluto may have a tunnel with no policy of its own, as when two connections share a selector.
func TestOnlyAPolicyThatWasRemovedIsRepaired(t *testing.T) {
	r := newRig(t, "5.2")
	r.establish()
	r.facts.Found.Drift = []bridge.Drift{{Name: "c", Kind: "policy"}}
	r.want("never seen", r.run(time.Hour))
	r.facts.Found.Removed = map[string]bool{"c": true}
	r.want("flushed", r.run(time.Second), "down after 0s")
}

func TestATemplateIsInitiatedTowardsItsTargetsAndItsLastPeers(t *testing.T) {
	r := newRig(t, "4.10")
	r.planner, r.facts = New(r.planner.options), Facts{}
	r.conn.Remote.Host = netip.Addr{}
	r.entry.Up, r.entry.Targets, r.entry.Peers = intent.Yes, []netip.Addr{peer}, []netip.Addr{late}
	r.want("in a recovery", r.run(time.Hour), "initiate after 0s", "initiate after 0s")
	if !r.last.Owed["c"] {
		t.Error("the target is no longer owed")
	}
}

func TestAStartUnroutesATrapAndNeverATunnel(t *testing.T) {
	for tunnelled, want := range map[bool]int{false: 1, true: 0} {
		planner := New(Options{Quirks: libreswan.Version("4.10").Quirks()})
		unrouted := intent.Entry{Name: "c", Origin: intent.FromConfig, Auto: libreswan.AutoRoute, Route: intent.No}
		conns := whack.NewLoaded([]whack.Connection{{Name: "c", Parsed: true, Routed: true, Tunnelled: tunnelled}})
		plan := planner.Plan(Intent{Entries: []intent.Entry{unrouted}}, Facts{Loaded: conns}, time.Now())
		if len(plan.Actions) != want {
			t.Errorf("with a tunnel: %v; want %d unroutes, have %+v", tunnelled, want, plan.Actions)
		}
	}
}
