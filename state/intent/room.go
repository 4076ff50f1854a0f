package intent

import (
	"os"

	"golang.org/x/sys/unix"
)

// This file reserves room for the ledger, so that clients' requests are still stored after another program has filled the disk.
// A reservation that fails is no error, and is tried again. A write that fails is one.

// headroom takes some fifty new connections, and far more of any other change.
const headroom = 128 << 10

// A room is what a journal has reserved.
type room struct {
	// ahead is the size to which the journal's file can grow on a full disk.
	ahead int64
	// ballast is a file without a name that holds ballastSize bytes. It is given up for the journal's next file.
	ballast     *os.File
	ballastSize int64
}

// reserve makes sure of the room for more lines in the journal's file, and then of that for a file to replace it with.
// It goes ahead in steps, so that most calls do nothing.
func (j *journal) reserve() {
	needed, wanted := j.size+headroom*3/4, j.size+headroom
	if j.room.ahead < needed && allocate(j.file, wanted) {
		j.room.ahead = wanted
	}
	if j.room.ballast == nil {
		j.room.ballast = namelessFile(j.path + ".ballast")
	}
	if j.room.ballast != nil && j.room.ballastSize < needed && allocate(j.room.ballast, wanted) {
		j.room.ballastSize = wanted
	}
}

func (r *room) dropBallast() {
	if r.ballast != nil {
		r.ballast.Close()
	}
	r.ballast, r.ballastSize = nil, 0
}

// allocate leaves the file's size and content as they are.
func allocate(file *os.File, size int64) (ok bool) {
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size) == nil
}

// namelessFile makes one that goes when it is closed, or returns nil.
func namelessFile(path string) *os.File {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil
	}
	_ = os.Remove(path) // if it stays, it is used again
	return file
}
