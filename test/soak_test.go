package test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

var (
	faults = flag.Int("faults", 15, "how many faults the soak deals on each version")
	seed   = flag.Uint64("seed", 1, "what the soak's faults and the random edits follow from")
)

// A soak is two supervised gateways under random faults, and a model of what should be up between them.
type soak struct {
	pair
	random *rand.Rand
	// flows has the traffic of each cable that should be up, by subnet. It is nil until the first check.
	flows map[int]*lab.Flow
	// lossy ends the loss of IKE packets, while there is one.
	lossy func()
	// configured is the traffic of the config's connection, and edits counts the changes to that.
	configured *lab.Flow
	edits      int
}

const (
	soakCables     = 4
	killSupervisor = "kill the supervisor"
)

var soakFlags = []string{"--probe-timeout", "3s"}

func soakCable(i int) cable {
	return cable{subnet: i, extra: []string{"--pfs", "--retransmit-timeout", "15"}}
}

// configure gives a the connection that reloads change. Its lifetime shows which edit pluto has.
func (s *soak) configure() {
	s.a.Write(configPath, s.soakSection("auto=start", fmt.Sprint("salifetime=", s.lifetime())))
}

func (s *soak) lifetime() int { return 20000 + s.edits }

func (s *soak) soakSection(more ...string) string {
	return s.apart("configured", soakCables, append(more, "retransmit-timeout=15")...)
}

// toggle adds a cable that isn't there, or deletes one that is.
func (s *soak) toggle(i int) {
	if flow, there := s.flows[i]; there {
		if flow != nil {
			sealed(s.t, flow)
			flow.Pause(true)
		}
		delete(s.flows, i)
		s.a.whack("--delete", "--name", soakCable(i).name())
		return
	}
	soakCable(i).declare(s.a, s.b)
	s.flows[i] = nil
}

func (s *soak) faults() map[string]func() {
	someCable := func() int { return s.random.IntN(soakCables) }
	// The next fault may come at any point of the recovery from this one.
	signal := func(g *gateway, sig syscall.Signal) func() {
		return func() {
			pid := g.awaitStatus("a pluto", func(s status.Status) bool { return s.Pluto.Pid != 0 }).Pluto.Pid
			_ = syscall.Kill(pid, sig) // an earlier fault may just have ended it
		}
	}
	return map[string]func(){
		"kill pluto":    signal(s.a, syscall.SIGKILL),
		"freeze pluto":  signal(s.a, syscall.SIGSTOP),
		"kill the peer": signal(s.b, syscall.SIGKILL),
		killSupervisor: func() {
			s.a.daemon.Stop(syscall.SIGKILL)
			s.a.supervise(soakFlags...)
		},
		"restart": func() { s.a.Run("pluto-supervisor", "restart") },
		"edit and reload": func() {
			s.edits++
			s.configure()
			s.a.Run("pluto-supervisor", "reload")
		},
		"rekey": func() {
			s.a.tryWhack("--name", soakCable(someCable()).name(), rekeyOption(s.a.System), "--asynchronous")
		},
		"add or delete": func() { s.toggle(someCable()) },
		"lose IKE packets": func() {
			if s.lossy == nil {
				s.lossy = s.b.dropIKE("numgen inc mod 3 0")
			}
		},
	}
}

// check lets the gateways settle, and compares them with the model.
func (s *soak) check() {
	s.t.Helper()
	if s.lossy != nil {
		s.lossy()
		s.lossy = nil
	}
	want := []string{"configured"}
	for i := range s.flows {
		want = append(want, soakCable(i).name())
	}
	slices.Sort(want)
	if diff := cmp.Diff(want, slices.Sorted(maps.Keys(s.a.loaded()))); diff != "" {
		s.t.Fatalf("a connection was lost or revived:\n%s", diff)
	}
	for i := range s.flows {
		// Any sooner, the peer's trap would cross with the first initiate, which can leave stock 4.10 one-way.
		if s.flows[i] == nil {
			s.a.awaitState(soakCable(i).name(), status.Up)
			s.flows[i] = s.Flow(s.a.Client(i), s.b.Client(i), rate/2)
		}
		s.flows[i].Measure()
		sealed(s.t, s.flows[i])
	}
	if s.configured == nil {
		s.a.awaitState("configured", status.Up)
		s.configured = s.Flow(s.a.Client(soakCables), s.b.Client(soakCables), rate/2)
	}
	s.configured.Measure()
	sealed(s.t, s.configured)
	wantText(s.t, s.a.whack("--status"), fmt.Sprintf("ipsec_life: %ds", s.lifetime()))
	lab.Eventually(s.t, func() error {
		status, kernel, states := s.a.status(), s.a.Kernel(), s.a.whack("--showstates")
		for _, spi := range kernel.SPIs() {
			if !strings.Contains(states, strings.TrimLeft(spi, "0x")+"@") {
				return fmt.Errorf("the SA %s is left over", spi)
			}
		}
		// Out, in and forward, and a guard behind each.
		if !status.Converged.OK || len(kernel.Policies) != 2*guardsEach*len(want) || len(s.a.Pids("")) != 2 {
			return fmt.Errorf("converged: %v; %d policies for %d connections; processes %v", status.Converged, len(kernel.Policies), len(want), s.a.Pids(""))
		}
		return nil
	})
}

func TestSoak(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		s := &soak{pair: newPair(t, v), random: rand.New(rand.NewPCG(*seed, 0)), flows: map[int]*lab.Flow{}}
		s.configure()
		s.b.Write(configPath, s.soakSection("auto=ondemand"))
		s.b.supervise()
		s.a.supervise(soakFlags...)
		for i := range soakCables {
			soakCable(i).add(s.b, s.a)
			s.b.whack("--route", "--name", soakCable(i).name())
			s.toggle(i)
		}
		s.check()

		kinds := s.faults()
		names := slices.Sorted(maps.Keys(kinds))
		var recent []string
		t.Cleanup(func() { t.Logf("seed %d; the last faults were %q", *seed, recent) })
		var before usage
		for n := 1; n <= *faults; n++ {
			// A leak shows only in a supervisor that lasts.
			if n == *faults/2+1 {
				names = slices.DeleteFunc(names, func(name string) bool { return name == killSupervisor })
				s.check()
				before = s.a.restingUsage()
				t.Logf("after %d faults: %v", n-1, before)
			}
			name := names[s.random.IntN(len(names))]
			recent = append(recent[max(0, len(recent)-9):], name)
			if kinds[name](); n%5 == 0 || n == *faults {
				s.check()
			}
			if n > *faults/2 && n%50 == 0 {
				t.Logf("after %d faults: %v", n, s.a.restingUsage())
			}
		}
		lab.Eventually(t, func() error { return s.a.usage().within(before) })
	})
}
