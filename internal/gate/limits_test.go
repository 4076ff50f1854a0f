package gate

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"pluto-supervisor/internal/whack"
)

// holding is a pluto that never ends its answer to an initiate.
func (r *rig) holding(conn net.Conn, request whack.Request) bool {
	if !request.Ops.Has(whack.Initiate) {
		return say(conn, "002 done\n")
	}
	_, _ = io.WriteString(conn, "002 initiating\n")
	r.t.Cleanup(func() { conn.Close() })
	return true
}

func TestWaitingClientsLockNobodyOut(t *testing.T) {
	r := newRigWith(t, 16)
	r.open(r.holding)
	for range cap(r.places.waiting) {
		_, err := r.send("--name c --initiate").Read(make([]byte, 100))
		must(t, err)
	}
	for range 2 * cap(r.places.connected) {
		wantReset(t, r.send("--name c --initiate"))
		wantAnswer(t, r.send("--name c --initiate --asynchronous"), "002 initiating\n")
		wantAnswer(t, r.send("--name c --delete"), "002 done\n")
	}
}

func TestAShutdownPassesACrowd(t *testing.T) {
	r := newRigWith(t, 16)
	for range cap(r.places.waiting) + cap(r.places.admitted) {
		r.queue("--status")
	}
	wantReset(t, r.send("--status"))
	wantAnswer(t, r.send("--shutdown"), "")
	r.Refuse(io.EOF)
}

func TestAFailedConnectToALivingPluto(t *testing.T) {
	r := newRig(t)
	client, _ := r.startPluto(r.holding)
	client.Running = func() bool { return true }
	r.Open(session{r, client})
	hidden := client.Socket + ".hidden"
	must(t, os.Rename(client.Socket, hidden))
	wantReset(t, r.send("--name lost --delete"))

	repeated := r.queue("--name repeated --delete")
	must(t, os.Rename(hidden, client.Socket))
	wantAnswer(t, repeated, "002 done\n")
	r.wantCommitted("repeated")

	unpin, err := client.Pin()
	must(t, err)
	defer unpin()
	must(t, os.Remove(client.Socket))
	wantAnswer(t, r.send("--name pinned --delete"), "002 done\n")
}

func TestARequestIsNeverSentToAnotherBuild(t *testing.T) {
	r := newRig(t)
	queued := r.queue("--name c --psk --encrypt --host 198.18.0.1 --to --host 198.18.0.2")
	client, _ := r.startPluto(func(conn net.Conn, _ whack.Request) bool {
		t.Error("the uncalibrated pluto got the old build's bytes")
		return say(conn, "")
	})
	r.Open(session{r, &whack.Client{Protocol: whack.Relay("unix"), Socket: client.Socket}})
	wantReset(t, queued)
	r.wantCommitted()
}

func TestAClientThatKeepsReadingGetsAReplyOfAnyLength(t *testing.T) {
	line := "000 " + strings.Repeat("x", 3995) + "\n"
	lines := 2 * MaxReply / len(line)
	r := newRig(t)
	var received atomic.Int64
	r.open(func(conn net.Conn, _ whack.Request) bool {
		for i := range lines {
			// The client is never so slow as to leave the limit unread.
			eventually(t, func() bool { return int64(i*len(line))-received.Load() < MaxReply*3/4 })
			_, _ = io.WriteString(conn, line)
		}
		return say(conn, "")
	})
	conn := r.send("--status")
	for buf := make([]byte, 4096); ; {
		n, err := conn.Read(buf)
		received.Add(int64(n))
		if errors.Is(err, io.EOF) {
			break
		}
		must(t, err)
	}
	if have := received.Load(); have != int64(lines*len(line)) {
		t.Errorf("have %d bytes", have)
	}
}
