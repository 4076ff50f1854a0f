package rundir

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestOneOwnerAtATime(t *testing.T) {
	dir := Dir(t.TempDir() + "/new")
	first, err := Acquire(dir, false)
	if err == nil {
		err = first.Occupy()
	}
	if err != nil {
		t.Fatal(err)
	}
	_, err = Acquire(dir, false)
	if busy, ok := errors.AsType[*BusyError](err); !ok || busy.Pid != os.Getpid() {
		t.Errorf("a second owner gets %v", err)
	}

	// Once the directory has been made anew, its files are the new owner's.
	if err := os.RemoveAll(string(dir)); err != nil {
		t.Fatal(err)
	}
	second, err := Acquire(dir, false)
	if err != nil {
		t.Fatal(err)
	}
	defer second.Close()
	if err := errors.Join(second.Occupy(), first.Vacate(true), first.Close()); err != nil || dir.namedPid() != os.Getpid() {
		t.Errorf("the old owner removed the new one's files: %v", err)
	}
}

func TestLongPathIsRefusedWithItsRemedy(t *testing.T) {
	if _, err := Acquire(Dir("/"+strings.Repeat("x", 91)), false); err == nil || !strings.Contains(err.Error(), "1 bytes too long") {
		t.Errorf("have %v", err)
	}
}

func FuzzPidFile(f *testing.F) {
	for _, seed := range []string{"", "42\n", " 42\r\n", "-1", "99999999999999999999", "4 2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if pid := parsePid(text); pid < 0 || pid > 0 && !strings.Contains(text, fmt.Sprint(pid)) {
			t.Errorf("%q names %d", text, pid)
		}
	})
}
