package test

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"pluto-supervisor/test/lab"
)

// usage is what a supervisor holds, by its own metrics. The heap is what its last collection found alive.
type usage struct {
	descriptors, goroutines, heapKiB int
	collected                        time.Time
}

func (u usage) String() string {
	return fmt.Sprintf("%d descriptors, %d goroutines, a live heap of %d KiB", u.descriptors, u.goroutines, u.heapKiB)
}

// within has slack for a probe in flight, and for what fills up once: the evidence of ten recoveries, and the libraries' caches.
func (u usage) within(before usage) error {
	if u.descriptors > before.descriptors+3 || u.goroutines > before.goroutines+3 || u.heapKiB > before.heapKiB+512 {
		return fmt.Errorf("the supervisor leaks: it had %v, and has %v", before, u)
	}
	return nil
}

func (g *gateway) usage() usage {
	g.t.Helper()
	metrics := g.metrics()
	gauge := func(name string) float64 {
		_, after, _ := strings.Cut(metrics, "\n"+name+" ")
		text, _, _ := strings.Cut(after, "\n")
		value, err := strconv.ParseFloat(text, 64)
		if err != nil {
			g.t.Fatalf("%s: the metric %s: %v", g.Name, name, err)
		}
		return value
	}
	return usage{
		descriptors: int(gauge("process_open_fds")), goroutines: int(gauge("go_goroutines")), heapKiB: int(gauge("go_gc_heap_live_bytes")) >> 10,
		collected: time.UnixMilli(int64(1000 * gauge("go_memstats_last_gc_time_seconds"))),
	}
}

// restingUsage waits for a collection, so that the heap is not one from the midst of a recovery.
func (g *gateway) restingUsage() (u usage) {
	g.t.Helper()
	since := time.Now()
	lab.Eventually(g.t, func() error {
		if u = g.usage(); u.collected.Before(since) {
			return fmt.Errorf("%s: no collection since %v", g.Name, u.collected)
		}
		return nil
	})
	return u
}
