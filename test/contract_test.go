package test

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/test/lab"
)

// These scenarios hold the simulation's model of pluto to the real one.

// A prediction is what the model says of a step.
type prediction struct {
	refused, crashed bool
	after            []string
}

// predict runs a script on the model. The first prediction is for pluto's start.
func predict(t *testing.T, v lab.System, s script, livePeer bool) (predictions []prediction) {
	synctest.Test(t, func(*testing.T) {
		w := plutotest.NewWorld(libreswan.Version(v.Name), scriptLocal)
		w.Config, w.Absent[scriptPeer] = maps.Clone(scriptConfig), !livePeer
		daemon := w.NewDaemon(nil)
		for _, step := range append(script{{verb: "start"}}, s...) {
			w.Lock()
			reply := takeOnModel(w, step)
			w.Unlock()
			time.Sleep(time.Second)
			w.Lock()
			predictions = append(predictions, prediction{
				refused: reply.Err() != nil, crashed: !daemon.Alive(),
				after: append(describeListing(daemon.Listing()), describeModelPolicies(w)...),
			})
			w.Unlock()
		}
	})
	return predictions
}

func takeOnModel(w *plutotest.World, step scriptStep) whack.Reply {
	d := w.Daemon
	switch step.verb {
	case "start":
		d.LoadConfig(w.Config, pluto.Launch{})
	case "add":
		return d.Add(step.name, scriptConfig[step.name], true)
	case "delete":
		return d.Delete(step.name)
	case "route":
		return d.Route(step.name)
	case "unroute":
		return d.Unroute(step.name)
	case "initiate":
		return d.Initiate(step.name, netip.Addr{})
	case "call":
		return d.Initiate(step.name, scriptPeer)
	case "terminate":
		return d.Down(step.name)
	case "listen":
		return d.Listen()
	case "dial":
		d.Dial(step.name, scriptPeer)
	case "hangup":
		w.RestartPeer(scriptPeer)
	case "away", "back":
		w.Addresses[scriptLocal] = step.verb == "back"
	}
	return ""
}

func describeModelPolicies(w *plutotest.World) (lines []string) {
	for _, p := range w.Kernel.Policies {
		switch {
		case p.Dir != xfrm.Out:
		case len(p.Templates) == 0:
			lines = append(lines, fmt.Sprint(p.Dst, " pass"))
		case p.Templates[0].Dst.IsUnspecified():
			lines = append(lines, fmt.Sprint(p.Dst, " closed"))
		default:
			lines = append(lines, fmt.Sprint(p.Dst, " tunnel"))
		}
	}
	slices.Sort(lines)
	return lines
}

// holdToModel runs a script on bare pluto, and compares after each step.
func holdToModel(t *testing.T, v lab.System, s script, livePeer bool) {
	predictions := predict(t, v, s, livePeer)
	p := scripted(newPair(t, v), livePeer)
	runner{}.start(p.a)
	for i, want := range predictions {
		done := s[:i]
		if i > 0 {
			step := s[i-1]
			// Only these refusals change what the ledger records.
			if r := p.take(step); (step.verb == "route" || step.verb == "unroute") && want.refused != (r.Code != 0) {
				t.Fatalf("after %v: the model says that the last is refused: %v; pluto says %+v", done, want.refused, r)
			}
		}
		if want.crashed {
			p.a.daemon.Wait()
			return
		}
		lab.Eventually(t, func() error {
			if diff := cmp.Diff(want.after, p.a.describe()); diff != "" {
				return fmt.Errorf("the model (-) and pluto (+) differ after %v:\n%s", done, diff)
			}
			return nil
		})
	}
}

func TestTheModelAgreesWithPlutoWhileThePeerIsAbsent(t *testing.T) {
	withoutESP(t)
	verbs := []string{"add", "delete", "route", "route", "unroute", "initiate", "initiate", "terminate", "listen"}
	scripts := map[string]script{
		"shunts and groups": parseScript("unroute hole; route hole; delete hole; add hole; route hole; unroute group; delete group; add group; route group; listen"),
		"templates":         parseScript("call template; terminate template; delete pool; add pool"),
		// 5.2 crashes if it loses the address of a group.
		"addresses": parseScript("delete group; route added; away; listen; route started; delete hole; unroute routed; back; listen; route added"),
	}
	for seed := range uint64(sized(3, 20)) {
		scripts[fmt.Sprint("seed ", seed)] = randomScript(seed, 30, verbs, []string{"added", "routed", "started"})
	}
	eachVersion(t, func(t *testing.T, v lab.System) {
		for name, s := range scripts {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				holdToModel(t, v, s, false)
			})
		}
	})
}

func TestTheModelAgreesWithPlutoOverTunnels(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		steps := `initiate routed; terminate routed; dial added; hangup added; unroute added; initiate added; terminate added;
			call template; delete template; terminate started; initiate started; delete group; away; listen`
		holdToModel(t, v, parseScript(steps), true)
	})
}

func TestTheModelAgreesWithPlutoOnTheUnrouteOfATunnel(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		holdToModel(t, v, parseScript("initiate added; unroute added"), true)
	})
}
