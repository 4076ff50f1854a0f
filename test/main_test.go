// Package test has the scenarios: the built supervisor, real pluto and real ESP, in the lab's guest.
package test

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pluto-supervisor/test/lab"
)

var long = flag.Bool("long", false, "run every scenario on both versions, and give outages and repetitions their full size")

func TestMain(m *testing.M) { os.Exit(lab.Main(m, prepare)) }

// An artifact takes long to build, so that is done only for a run with a scenario that needs it. It is built outside the guest.
type artifact struct {
	neededBy []string
	build    func(checkout, files string) error
}

var artifacts []artifact

// mayRun reports whether -run could select the scenario. It takes the patterns for subtests too, which can only err towards yes.
func mayRun(scenario string) bool {
	for pattern := range strings.SplitSeq(flag.Lookup("test.run").Value.String(), "/") {
		if matched, err := regexp.MatchString(pattern, scenario); matched || err != nil {
			return true
		}
	}
	return false
}

func prepare(checkout, files string) error {
	for _, a := range artifacts {
		if !slices.ContainsFunc(a.neededBy, mayRun) {
			continue
		}
		if err := a.build(checkout, files); err != nil {
			return err
		}
	}
	return os.CopyFS(filepath.Join(files, "packaging"), os.DirFS(filepath.Join(checkout, "packaging")))
}

// withoutESP, at the top of a scenario, declares that it needs no ESP, systemd, cgroup or setting of the whole kernel, so that
// make lab runs it natively. The lab has to know that before any scenario starts, so it looks for the call in the source
// of the Test function itself: one in a helper doesn't count.
func withoutESP(*testing.T) {}

// longOnly, at the top of a scenario, leaves it to make test-long. Only -short skips it, so it can still be run by name.
func longOnly(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("left to make test-long")
	}
}

// eachVersion runs a scenario on Libreswan 4.10 and 5.2, beside others.
func eachVersion(t *testing.T, scenario func(t *testing.T, v lab.System)) {
	t.Helper()
	onVersions(t, lab.Versions, scenario)
}

// onVersion runs a scenario on that version, beside others. The long run takes both.
func onVersion(t *testing.T, v lab.System, scenario func(t *testing.T, v lab.System)) {
	t.Helper()
	if *long {
		eachVersion(t, scenario)
		return
	}
	onVersions(t, []lab.System{v}, scenario)
}

func onVersions(t *testing.T, versions []lab.System, scenario func(t *testing.T, v lab.System)) {
	t.Helper()
	t.Parallel()
	for _, v := range versions {
		t.Run(v.Name, func(t *testing.T) {
			t.Parallel()
			scenario(t, v)
		})
	}
}

// sized picks a size for the usual run or the long one.
func sized[T ~int | ~int64](usual, full T) T {
	if *long {
		return full
	}
	return usual
}
