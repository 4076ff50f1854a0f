package rundir

import (
	"errors"
	"fmt"
	"os"
	"slices"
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

func TestRemovedFilesLetNoSecondOwnerInAndComeBack(t *testing.T) {
	dir := Dir(t.TempDir())
	lock, err := Acquire(dir, false)
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Close()
	errs := []error{lock.Occupy(), lock.NoteChild(os.Getpid())}
	for _, path := range lock.OwnFiles() {
		errs = append(errs, os.RemoveAll(path))
	}
	if _, err := Acquire(dir, false); err == nil || lock.Gone() {
		t.Errorf("a second owner gets %v; gone: %v", err, lock.Gone())
	}
	if err := errors.Join(append(errs, lock.Restore())...); err != nil {
		t.Fatal(err)
	}
	if slices.ContainsFunc(append(lock.OwnFiles(), dir.childFile()), Missing) || dir.namedPid() != os.Getpid() {
		t.Error("not all files are back")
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
