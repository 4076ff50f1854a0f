// Package rundir owns a run directory: one lock, and files that are removed only when their owner is provably dead.
package rundir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Default is Libreswan's own run directory.
const Default = "/run/pluto"

// A Dir is the absolute path of a run directory.
type Dir string

func (d Dir) join(names ...string) string { return filepath.Join(string(d), filepath.Join(names...)) }

// Gate is the control socket that clients know as pluto's.
func (d Dir) Gate() string { return d.join("pluto.ctl") }

// PidFile holds the supervisor's pid, because callers use it to mean "stop this service".
func (d Dir) PidFile() string { return d.join("pluto.pid") }

// API is the supervisor's own socket.
func (d Dir) API() string { return d.join("supervisor.sock") }

// State is the directory of what outlives pluto.
func (d Dir) State() string { return d.join("state") }

// Private is pluto's own run directory, and holds our scratch files.
func (d Dir) Private() string { return d.join("child") }

// Config has the copy of the applied config that pluto reads, each file under its own path.
func (d Dir) Config() string { return d.join("child", "config") }

// PlutoSocket is pluto's real control socket.
func (d Dir) PlutoSocket() string { return d.join("child", "pluto.ctl") }

// DirectSocket is a second name for PlutoSocket, while tunnels are being recovered.
func (d Dir) DirectSocket() string { return d.join("child", "real.ctl") }

// Recorder is where whack and addconn are made to send requests that no pluto is to see.
func (d Dir) Recorder() string { return d.join("child", "tape.ctl") }

func (d Dir) lockFile() string  { return d.join("supervisor.lock") }
func (d Dir) childFile() string { return d.join("child", "identity") }

// CheckLength reports a directory whose sockets' paths would not fit a socket address.
func (d Dir) CheckLength() error {
	const limit = len(unix.RawSockaddrUnix{}.Path) - 1
	if excess := max(len(d.API()), len(d.PlutoSocket())) - limit; excess > 0 {
		return fmt.Errorf("the run directory %s is %d bytes too long for the sockets in it: choose a shorter --rundir", d, excess)
	}
	return nil
}

// WriteFile replaces a file in one step. It doesn't sync: nothing in a run directory is of use after a reboot.
func WriteFile(path string, content []byte, mode os.FileMode) error {
	temp := path + ".new"
	_ = os.Remove(temp)
	err := os.WriteFile(temp, content, mode)
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
	}
	return err
}

// WriteLasting is WriteFile for a file that must outlast a loss of power, and that is for root alone. It makes the directory if there is none.
func WriteLasting(path string, content []byte) error {
	dir, temp := filepath.Dir(path), path+".new"
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	// The content must be on the disk before the name leads to it.
	err := WriteFile(temp, content, 0o600)
	if err == nil {
		err = syncFile(temp)
	}
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
		return err
	}
	return syncFile(dir)
}

func syncFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
