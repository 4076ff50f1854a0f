package xfrm

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// What the thread gets meanwhile depends on the test's own rights, so that is only logged.
func TestAThreadThatWentFirstIsScheduledAsBefore(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	scheduling := func() unix.SchedAttr {
		attr, err := unix.SchedGetAttr(0, 0)
		if err != nil {
			t.Fatal(err)
		}
		return *attr
	}
	before := scheduling()
	restore := goFirst()
	t.Logf("meanwhile: %+v", scheduling())
	restore()
	if after := scheduling(); after != before {
		t.Errorf("have %+v, want %+v", after, before)
	}
}
