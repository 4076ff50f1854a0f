package test

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/test/lab"
)

// rounds is how often a benchmark takes each measurement, at least. Those whose rounds last a minute or so take longRounds.
const rounds, longRounds = 5, 3

// Samples are the readings of one measurement.
type samples []float64

func (s *samples) add(d time.Duration) { *s = append(*s, d.Seconds()*1000) }

func (s samples) median() float64 {
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[len(s)/2] + sorted[(len(s)-1)/2]) / 2
}

func (s samples) over(divisor float64) (ratios samples) {
	for _, sample := range s {
		ratios = append(ratios, sample/divisor)
	}
	return ratios
}

// format gives the median, and in brackets the lowest and the highest reading.
func (s samples) format(unit string) string {
	return fmt.Sprintf("%s%s (%s–%s)", rounded(s.median()), unit, rounded(slices.Min(s)), rounded(slices.Max(s)))
}

// rounded keeps three significant digits.
func rounded(x float64) string {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'g', 3, 64), 64)
	return strconv.FormatFloat(x, 'f', -1, 64)
}

// A figure is one row of the table that `make bench` writes.
type figure struct {
	measure, against string
	unit             string
	ours, baseline   samples
	// target is the most that the ratio of the medians should be. With absolute, it is for our own median instead.
	// A figure without one is a fact.
	target   float64
	absolute bool
}

func (f figure) row(version string) string {
	baseline := f.baseline.median()
	ratio := ""
	if baseline != 0 {
		ratio = f.ours.over(baseline).format("×")
	}
	var verdict string
	switch {
	case f.target == 0:
	case f.absolute:
		verdict = judge(rounded(f.target)+f.unit, f.ours.median() <= f.target)
	default:
		verdict = judge(rounded(f.target)+"×", f.ours.median() <= f.target*baseline)
	}
	return tableRow(f.measure, version, f.ours.format(f.unit), f.against+": "+f.baseline.format(f.unit), ratio, verdict)
}

func judge(target string, met bool) string {
	if met {
		return target + ": met"
	}
	return target + ": **missed**"
}

func tableRow(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

// report prints a figure and adds it to the table. A missed target is a result, and no failure.
func (f figure) report(b *testing.B, version string) {
	b.Helper()
	if min(len(f.ours), len(f.baseline)) < longRounds {
		b.Fatalf("%s: only %d and %d readings", f.measure, len(f.ours), len(f.baseline))
	}
	reportRow(b, f.row(version))
}

func reportRow(b *testing.B, row string) {
	b.Helper()
	fmt.Print(row)
	appendResult(b, map[bool]string{false: "guest.md", true: "native.md"}[lab.Native()], row)
}

func appendResult(b *testing.B, name, text string) {
	b.Helper()
	file, err := os.OpenFile(lab.Out+"/"+name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	lab.Must(b, err)
	defer file.Close()
	_, err = file.WriteString(text)
	lab.Must(b, err)
}

// measureEachVersion runs a benchmark on Libreswan 4.10 and then on 5.2. It takes its own rounds, so b.N plays no part.
func measureEachVersion(b *testing.B, measure func(b *testing.B, v lab.System)) {
	b.Helper()
	for _, v := range lab.Versions {
		b.Run(v.Name, func(b *testing.B) { measure(b, v) })
	}
}

func TestFiguresCanMissTheirTarget(t *testing.T) {
	withoutESP(t)
	f := figure{measure: "m", against: "stock", unit: " ms", ours: samples{3, 1, 2, 90, 4}, baseline: samples{1234, 20, 40, 10}, target: 0.1}
	wantText(t, f.row("5.2"), "| m | 5.2 | 3 ms (1–90) | stock: 30 ms (10–1230) | 0.1× (0.0333–3) | 0.1×: met |")
	f.target = 0.09
	wantText(t, f.row("5.2"), "0.09×: **missed**")
	f.target, f.absolute = 2, true
	wantText(t, f.row("5.2"), "2 ms: **missed**")

	f.baseline, f.absolute = samples{0, 0, 5}, false
	wantText(t, f.row("5.2"), "| stock: 0 ms (0–5) |  | 2×: **missed** |")
	f.ours = f.baseline
	wantText(t, f.row("5.2"), "|  | 2×: met |")
}
