// Package libreswan knows the installation: its programs and version, pluto's arguments, and what must be done before pluto starts.
package libreswan

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/watch"
)

// An Install is Libreswan's programs.
type Install struct {
	Pluto, Whack, Addconn string
	Reaper                *proc.Reaper
	// Openswan is set if they are that project's instead.
	Openswan bool
}

// Locate finds the programs in execDir, or if that is empty, where packages put them.
func Locate(reaper *proc.Reaper, execDir string) (Install, error) {
	dirs := []string{"/usr/libexec/ipsec", "/usr/local/libexec/ipsec", "/usr/lib/ipsec"}
	if execDir != "" {
		dirs = []string{execDir}
	}
	for _, dir := range dirs {
		// Where we stand in for pluto, the real one has dpkg-divert's name.
		for _, name := range []string{"pluto", "pluto.distrib"} {
			path := filepath.Join(dir, name)
			if _, err := os.Stat(path); err == nil && !proc.SameFile(path, "/proc/self/exe") {
				return Install{path, filepath.Join(dir, "whack"), filepath.Join(dir, "addconn"), reaper, isOpenswan(dir)}, nil
			}
		}
	}
	return Install{}, fmt.Errorf("there is no pluto in %s: install Libreswan, or name its directory with --execdir", strings.Join(dirs, ", "))
}

// Stamp changes when any of the programs is replaced.
func (in Install) Stamp() string { return watch.Stamp(in.Paths()) }

// Paths lists the programs.
func (in Install) Paths() []string { return []string{in.Pluto, in.Whack, in.Addconn} }

// A Version is Libreswan's, such as "4.10".
type Version string

var versionPattern = regexp.MustCompile(`(Libreswan|Openswan) v?(\S+)`)

// A Release is what the installed pluto says of itself.
type Release struct {
	Version Version
	// Audits is set if it was built to log to the kernel's audit system.
	Audits bool
}

// Release asks the installed pluto.
func (in Install) Release(ctx context.Context) (Release, error) {
	out, err := in.Reaper.Run(ctx, in.Pluto, "--version")
	if err != nil {
		return Release{}, err
	}
	release := Release{Version: "unknown", Audits: strings.Contains(out, "LINUX_AUDIT")}
	if match := versionPattern.FindStringSubmatch(out); match != nil {
		release.Version = Version(match[2])
		if match[1] == "Openswan" {
			release.Version += " (Openswan)"
		}
	}
	return release, nil
}

// AtLeast compares a version's first two numbers. One that can't be read counts as new.
func (v Version) AtLeast(major, minor int) bool {
	var hasMajor, hasMinor int
	if _, err := fmt.Sscanf(string(v), "%d.%d", &hasMajor, &hasMinor); err != nil {
		return true
	}
	return hasMajor > major || hasMajor == major && hasMinor >= minor
}

func (v Version) before5() bool { return !v.AtLeast(5, 0) }

// ExitBusy is pluto's exit code for a run directory that is taken.
const ExitBusy = 10

// ExplainExit says what one of pluto's exit codes stands for, or nothing.
func ExplainExit(code int) string {
	return map[int]string{
		1: "a bad option or config, or a fatal error", 2: "it could not make its control socket", 3: "it could not fork",
		4: "a FIPS check failed", 5: "the kernel lacks IPsec support", 6: "the NSS database could not be opened",
		7: "the audit system failed", 8: "a seccomp violation", 9: "libunbound failed",
		ExitBusy: "it could not write to its run directory", 11: "an SELinux failure",
	}[code]
}
