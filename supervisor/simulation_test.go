package supervisor

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack/whacktest"
)

// The simulation runs the real supervisor on the models of pluto and the kernel, through random histories.
// A history follows from its seed alone. The order in which goroutines run does not, so a failure may need several runs to come back.

var (
	histories = flag.Int("histories", 200, "how many histories the simulation runs, which the recorded builds take in turn")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first history; the others count on from it")
)

func TestSimulation(t *testing.T) {
	builds := whacktest.Builds()
	for turn, build := range builds {
		version := build.Version
		t.Run(string(version), func(t *testing.T) {
			t.Parallel()
			const mostFailures = 4
			failures := 0
			for seed := *firstSeed; seed < *firstSeed+uint64(*histories) && failures < mostFailures; seed++ {
				if seed%uint64(len(builds)) != uint64(turn) {
					continue
				}
				h := randomHistory(rand.New(rand.NewPCG(seed, 0)))
				if failure := play(t, version, h); failure != "" {
					h, failure = shrink(t, version, h, failure)
					failures++
					t.Errorf("-seed %d -histories 1 breaks a promise. Its shortest form is\n%v\n%s", seed, h, failure)
				}
			}
		})
	}
}

// Random histories seldom have a request follow a listen before the next poll, so a quick batch would miss this.
func TestATrapThatPlutoForgetsGoesWithItsConnection(t *testing.T) {
	const site, autoStart, autoRoute = 0, 0, 1
	for _, variant := range []int{autoStart, autoRoute} {
		for _, last := range []verb{remove, replace} {
			h := history{sections: []section{{site, variant}}, moves: []move{
				{verb: route, role: site, pause: settleTime},
				{verb: toggleAddr, role: site},
				{verb: listen, role: site},
				{verb: last, role: site},
			}}
			if failure := play(t, "5.2", h); failure != "" {
				t.Errorf("%v\n%s", h, failure)
			}
		}
	}
}

// The intent explains such a trap for a while, which must not make us forget that pluto doesn't know of it.
func TestATrapThatPlutoForgetsGoesWithItsSubnet(t *testing.T) {
	const inner, autoRoute, otherSubnet = 1, 1, 5
	for _, build := range whacktest.Builds() {
		h := history{sections: []section{{inner, autoRoute}}, moves: []move{
			{verb: toggleAddr, role: inner, pause: 200 * time.Millisecond},
			{verb: listen, role: inner, pause: settleTime},
			{verb: replace, role: inner, variant: otherSubnet, pause: settleTime},
		}}
		if failure := play(t, build.Version, h); failure != "" {
			t.Errorf("on %s: %v\n%s", build.Version, h, failure)
		}
	}
}

// Only if the tunnel has come in the very second of the down does nothing else show that it is the newer of the two.
func TestUnroutingAGroupLeavesItsTunnelsTheirBridges(t *testing.T) {
	const group = 7
	h := history{sections: []section{{role: group}}, moves: []move{
		{verb: takeDown, role: group, pause: 200 * time.Millisecond},
		{verb: dial, role: group, pause: settleTime},
		{verb: unroute, role: group, pause: settleTime},
		{verb: crash, pause: settleTime},
	}}
	if failure := play(t, "4.10", h); failure != "" {
		t.Errorf("%v\n%s", h, failure)
	}
}

// The kernel has refused each poll until pluto installs the shunt.
func TestAShuntFromBeforeTheFirstPollIsPlutos(t *testing.T) {
	const group, fourErrors, toItsPeer = 7, 10, 0
	h := history{sections: []section{{role: group}}, moves: []move{
		{verb: togglePeer, role: group},
		{verb: netlinkFails, variant: fourErrors, pause: 200 * time.Millisecond},
		{verb: send, role: group, variant: toItsPeer, pause: time.Second},
		{verb: crash, pause: settleTime},
	}}
	if failure := play(t, "5.2", h); failure != "" {
		t.Errorf("%v\n%s", h, failure)
	}
}

// A slow pluto gets the initiates of one plan in several turns, and clients go in between.
func TestADownBetweenTwoTurnsOfInitiatesStands(t *testing.T) {
	const site, inner, second, autoStart = 0, 1, 2, 0
	for pause := time.Duration(0); pause < 5*time.Second; pause += 200 * time.Millisecond {
		h := history{
			sections: []section{{site, autoStart}, {inner, autoStart}, {second, autoStart}}, traffic: true, requestTime: 300 * time.Millisecond,
			moves: []move{{verb: crash, pause: pause}, {verb: takeDown, role: second}},
		}
		if failure := play(t, "5.2", h); failure != "" {
			t.Fatalf("%v\n%s", h, failure)
		}
	}
}

// play returns the first promise that a history breaks, with the supervisor's log and the kernel's state, or nothing.
func play(t *testing.T, version libreswan.Version, h history) (failure string) {
	dir, err := os.MkdirTemp("", "simulation")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	synctest.Test(t, func(*testing.T) {
		s := newSimulation(version, dir, h)
		s.run(h.moves)
		failure = s.failure
	})
	return failure
}

// shrink leaves out each move and each section without which the history still fails.
func shrink(t *testing.T, version libreswan.Version, h history, failure string) (history, string) {
	try := func(shorter history) {
		const runs = 5
		for range runs {
			if again := play(t, version, shorter); again != "" {
				h, failure = shorter, again
				return
			}
		}
	}
	for i := len(h.moves) - 1; i >= 0; i-- {
		try(history{h.sections, slices.Delete(slices.Clone(h.moves), i, i+1), h.traffic, h.requestTime})
	}
	for i := len(h.sections) - 1; i >= 0; i-- {
		try(history{slices.Delete(slices.Clone(h.sections), i, i+1), h.moves, h.traffic, h.requestTime})
	}
	return h, failure
}

func (h history) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "  config: %v; traffic: %v\n", h.sections, h.traffic)
	for _, m := range h.moves {
		fmt.Fprintf(&text, "  %v\n", m)
	}
	return text.String()
}

// Few histories have the supervisor die at just the step that these need.
func TestHistoriesWithARareStep(t *testing.T) {
	builds := whacktest.Builds()
	for what, seed := range map[string]uint64{
		"a death between the two directions of a narrowed bridge":       6107,
		"a death while pluto installs a narrowed tunnel":                10308,
		"a trap that no poll has seen, whose address and subnet change": 66616,
	} {
		h := randomHistory(rand.New(rand.NewPCG(seed, 0)))
		if failure := play(t, builds[seed%uint64(len(builds))].Version, h); failure != "" {
			t.Errorf("%s: %v\n%s", what, h, failure)
		}
	}
}
