package supervisor

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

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
	// A history leaves nothing but garbage, and the default has the collector run several times in each.
	before := debug.SetGCPercent(800)
	t.Cleanup(func() { debug.SetGCPercent(before) })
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

// play returns the first promise that a history breaks, with the supervisor's log and the kernel's state, or nothing.
func play(t *testing.T, version libreswan.Version, h history) (failure string) {
	dir, err := os.MkdirTemp("", "simulation")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	synctest.Test(t, func(*testing.T) {
		s := newSimulation(version, dir, h)
		s.run(h)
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
		shorter := h
		shorter.moves = slices.Delete(slices.Clone(h.moves), i, i+1)
		try(shorter)
	}
	for i := len(h.sections) - 1; i >= 0; i-- {
		shorter := h
		shorter.sections = slices.Delete(slices.Clone(h.sections), i, i+1)
		try(shorter)
	}
	return h, failure
}

func (h history) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "  config: %v; traffic: %v; brief keep-for: %v; the standby wins: %v; no rehearsal: %v; peers: %+v\n",
		h.sections, h.traffic, h.keepsBriefly, h.standbyWins, h.noNamespaces, h.habits)
	for _, m := range h.moves {
		fmt.Fprintf(&text, "  %v\n", m)
	}
	return text.String()
}
