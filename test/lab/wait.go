package lab

import (
	"flag"
	"testing"
	"time"
)

var patience = flag.Duration("patience", 90*time.Second, "how long a test waits for something that should happen soon")

// Deadline is when a test stops waiting for something that should happen soon.
func Deadline() time.Time { return time.Now().Add(*patience) }

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits until check has no complaint, and ends the test with the last one after -patience.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	Within(t, *patience, check)
}

// Within is Eventually with a limit of the caller's choice.
func Within(t testing.TB, limit time.Duration, check func() error) {
	t.Helper()
	deadline := time.Now().Add(limit)
	for {
		began := time.Now()
		err := check()
		if err == nil {
			return
		}
		if began.After(deadline) {
			t.Fatalf("after %v: %v", limit, err)
		}
		// Checks must leave most of the CPU to what they wait for.
		time.Sleep(min(time.Second, 50*time.Millisecond+4*time.Since(began)+(limit-time.Until(deadline))/20))
	}
}

// Throughout ends the test if check complains at any time during period.
func Throughout(t testing.TB, period time.Duration, check func() error) {
	t.Helper()
	for began := time.Now(); time.Since(began) < period; time.Sleep(time.Second) {
		if err := check(); err != nil {
			t.Fatalf("%v into %v: %v", time.Since(began).Round(time.Millisecond), period, err)
		}
	}
}
