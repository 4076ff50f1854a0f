package veto

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

func init() { runtime.LockOSThread() }

func message(size int, kind uint16) []byte {
	header := binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint32(nil, uint32(size)), kind)
	return append(header, make([]byte, size-len(header))...)
}

// A thread of the test plays pluto, and a pipe the kernel.
func TestOnlyFlushesAreDefused(t *testing.T) {
	if err := Check(); err != nil {
		t.Fatal(err)
	}
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	go func() {
		defer writer.Close()
		runtime.LockOSThread()
		listener, err := Install()
		if err != nil {
			t.Error(err)
			return
		}
		go listener.Serve(unix.Gettid(), func() {})
		for _, m := range [][]byte{message(16, xfrm.MsgFlushPolicy), message(20, xfrm.MsgFlushSA), message(20, 0x10), message(24, xfrm.MsgFlushSA)} {
			if _, err := writer.Write(m); err != nil {
				t.Error(err)
			}
		}
	}()
	have, err := io.ReadAll(reader)
	want := bytes.Join([][]byte{message(16, unix.NLMSG_NOOP), message(20, unix.NLMSG_NOOP), message(20, 0x10), message(24, xfrm.MsgFlushSA)}, nil)
	if err != nil || !bytes.Equal(have, want) {
		t.Errorf("have % x, %v", have, err)
	}
}
