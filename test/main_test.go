// Package test has the scenarios: the built supervisor, real pluto and real ESP, in the lab's guest.
package test

import (
	"flag"
	"os"
	"path/filepath"
	"testing"

	"pluto-supervisor/test/lab"
)

var long = flag.Bool("long", false, "run every scenario on both versions, and give outages and repetitions their full size")

func TestMain(m *testing.M) { os.Exit(lab.Main(m, prepare)) }

// buildArtifacts adds the packages and the image, which only the deployment scenarios need.
var buildArtifacts = func(_, _ string) error { return nil }

func prepare(checkout, files string) error {
	if err := buildArtifacts(checkout, files); err != nil {
		return err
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
