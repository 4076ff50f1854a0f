package bounded

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestRead(t *testing.T) {
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	limit := Limit{kib, "shorten it"}
	full := strings.Repeat("x", kib)
	if err := errors.Join(os.WriteFile(at("full"), []byte(full), 0o600), os.WriteFile(at("over"), []byte(full+"x"), 0o600),
		unix.Mkfifo(at("fifo"), 0o600), os.Symlink("fifo", at("link")), os.Symlink(os.DevNull, at("masked"))); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{at("full"): full, at("masked"): "", os.DevNull: ""} {
		if text, err := limit.Read(path); err != nil || string(text) != want {
			t.Errorf("%s gives %d bytes and %v", path, len(text), err)
		}
	}
	for path, want := range map[string]string{
		at("over"): "is larger than the limit of 1 KiB: shorten it",
		// Its size is given as zero.
		"/proc/self/smaps": "is larger than the limit of 1 KiB",
		at("fifo"):         "is a FIFO", at("link"): "is a FIFO", dir: "is a directory", "/dev/zero": "is a device",
	} {
		_, err := limit.Read(path)
		if _, refused := errors.AsType[*Refusal](err); !refused || !strings.HasPrefix(err.Error(), path+" "+want) {
			t.Errorf("%s gives %v; want %q", path, err, want)
		}
	}
	if _, err := limit.Read(at("missing")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gives %v", err)
	}
	if _, err := Open(at("fifo"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		t.Error("a FIFO is opened for writing")
	}
}
