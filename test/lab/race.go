package lab

import (
	"flag"
	"os"
	"path/filepath"
)

var race = flag.Bool("race-supervisor", false, "build the supervisor with the race detector, and fail each scenario in which that reports")

// raceOptions sends each process's reports to a file on its host.
const (
	raceLog     = "/var/log/race"
	raceOptions = "log_path=" + raceLog + " atexit_sleep_ms=0"
)

// buildCommand builds the supervisor into files. The race detector needs cgo, which the Makefile's build turns off.
func buildCommand(checkout, files string) []string {
	if *race {
		return []string{"env", "CGO_ENABLED=1", "go", "build", "-C", checkout, "-race", "-o", files, "./cmd/pluto-supervisor"}
	}
	return []string{"make", "-s", "--no-print-directory", "-C", checkout, "build", "BIN=" + files}
}

// reportRaces fails the test with whatever the race detector has said on the host.
func (h *Host) reportRaces() {
	reports, _ := filepath.Glob(h.Path(raceLog) + ".*")
	for _, report := range reports {
		text, _ := os.ReadFile(report)
		h.t.Errorf("%s: the race detector says:\n%.8000s", h.Name, text)
	}
}
