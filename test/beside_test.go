package test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"pluto-supervisor/test/lab"
)

// holdToBare runs a script on bare and on supervised pluto. After each step the client has had the same answer,
// pluto has the same connections, and each destination's traffic fares the same. The one difference is that auto=start
// closes a connection's traffic, until a client unroutes it, deletes it or defines it anew.
func holdToBare(t *testing.T, v lab.System, s script, livePeer bool) {
	bare, supervised := scripted(newPair(t, v), livePeer), scripted(newPair(t, v), livePeer)
	runner{}.start(bare.a)
	supervised.a.supervise()
	started, closes := scriptConfig["started"].RemoteSubnet.String(), true
	for i := 0; ; i++ {
		lab.Eventually(t, func() error {
			want := bare.a.describe()
			if closes && !slices.ContainsFunc(want, func(line string) bool { return strings.HasPrefix(line, started) }) {
				want = append(want, started+" closed")
			}
			if diff := cmp.Diff(want, supervised.a.describe(), cmpopts.SortSlices(strings.Compare)); diff != "" {
				return fmt.Errorf("bare (-) and supervised (+) differ after %v:\n%s", s[:i], diff)
			}
			return nil
		})
		if i == len(s) {
			break
		}
		if bare.a.mishandles(s[i]) {
			continue
		}
		want, have := bare.take(s[i]), supervised.take(s[i])
		if want.Code != have.Code {
			t.Fatalf("after %v, bare pluto answers %v with %+v, and supervised with %+v", s[:i], s[i], want, have)
		}
		if s[i].name == "started" && have.Code == 0 && slices.Contains([]string{"unroute", "delete", "add"}, s[i].verb) {
			closes = false
		}
	}
	if repairs := supervised.a.repairs(); len(repairs) > 0 {
		t.Errorf("a healthy pluto was repaired, with %q:\n%s", repairs, regexp.MustCompile(`.*repairing.*`).FindAllString(supervised.a.daemon.Output(), -1))
	}
}

// mishandles reports whether bare pluto would get a step wrong. The supervisor does better with those, so they are not compared.
func (g *gateway) mishandles(step scriptStep) bool {
	switch step.verb {
	case "route": // Libreswan 5 forgets it for a connection that is negotiating
		return slices.Contains(g.describe(), step.name+" up")
	case "unroute": // Libreswan 4.10 crashes over a connection that has a tunnel
		hasTunnel := func(line string) bool { return strings.HasPrefix(line, step.name+" routed tunnelled") }
		return g.System.Name == lab.V4.Name && slices.ContainsFunc(g.describe(), hasTunnel)
	}
	return false
}

var besideVerbs = []string{"add", "delete", "route", "route", "unroute", "initiate", "initiate", "terminate", "listen", "flap"}

func TestHistoriesGoAsOnBarePlutoWhileThePeerIsAbsent(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		for seed := range uint64(sized(3, 20)) {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				t.Parallel()
				holdToBare(t, v, randomScript(seed, 40, besideVerbs, []string{"added", "routed", "started", "hole"}), false)
			})
		}
	})
}

func TestHistoriesGoAsOnBarePlutoOverTunnels(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		for seed := range uint64(sized(1, 5)) {
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				holdToBare(t, v, randomScript(seed, sized(10, 40), besideVerbs, []string{"added", "routed", "started"}), true)
			})
		}
	})
}
