package gate

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

var build = whacktest.Version("5.4")

// A rig is a gate, its owner, and stand-in plutos. These speak 5.4's packet socket; the lab covers the stream.
type rig struct {
	*Gate
	t    *testing.T
	path string
	// unstored is why no change can be stored.
	unstored error

	mu        sync.Mutex
	committed []string
}

func (*rig) Offline(r whack.Request) (whack.Reply, bool) { return "", r.Ops == whack.Delete }
func (r *rig) Stored() error                             { return r.unstored }
func (*rig) Shutdown(whack.Request) whack.Reply          { return "" }
func (*rig) Observe(whack.Op, time.Duration, bool)       {}

// A session notes in its rig what is committed.
type session struct {
	rig    *rig
	client *whack.Client
}

func (s session) Pluto() whack.Pluto        { return s.client }
func (s session) Protocol() *whack.Protocol { return s.client.Protocol }

func (session) Vet(_ context.Context, r whack.Request, err error) (whack.Request, error) {
	return r, err
}

func (session) Prepare(context.Context, whack.Request) (whack.Reply, error) { return "", nil }

func (s session) Commit(_ context.Context, request whack.Request, _ Caller, _ whack.Reply) {
	s.rig.mu.Lock()
	defer s.rig.mu.Unlock()
	s.rig.committed = append(s.rig.committed, request.Name)
}

func (r *rig) wantCommitted(names ...string) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if diff := cmp.Diff(names, r.committed); diff != "" {
		r.t.Error(diff)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func socketPath(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "gate") // t.TempDir can be too long for a socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir + "/ctl"
}

func newRig(t *testing.T) *rig {
	t.Helper()
	return newRigWith(t, Descriptors)
}

func newRigWith(t *testing.T, descriptors int) *rig {
	t.Helper()
	r := &rig{t: t, path: socketPath(t)}
	r.Gate = New(Config{Owner: r, Log: hclog.NewNullLogger(), RequestTimeout: 50 * time.Millisecond, QueueTimeout: time.Hour, Descriptors: descriptors})
	_, err := r.Listen(r.path, build.Protocol, nil)
	must(t, err)
	t.Cleanup(r.Close)
	return r
}

// open starts a pluto that answers probes, and leaves other requests to handle. It dies when that returns false.
func (r *rig) open(handle func(conn net.Conn, request whack.Request) bool) (dead <-chan struct{}) {
	client, dead := r.startPluto(handle)
	r.Open(session{r, client})
	return dead
}

func (r *rig) startPluto(handle func(conn net.Conn, request whack.Request) bool) (client *whack.Client, dead <-chan struct{}) {
	client = &whack.Client{Protocol: build.Protocol, Socket: socketPath(r.t)}
	listener, err := net.Listen("unixpacket", client.Socket)
	must(r.t, err)
	r.t.Cleanup(func() { listener.Close() })
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer listener.Close()
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			buf := make([]byte, whack.MaxRequest)
			n, _ := conn.Read(buf)
			if request, _ := client.Protocol.Parse(buf[:n]); request.Ops == whack.BriefStatus {
				say(conn, "000 IKE SAs: total(0)\n")
			} else if !handle(conn, request) {
				return
			}
		}
	}()
	return client, done
}

func say(conn net.Conn, text string) bool {
	_, _ = io.WriteString(conn, text)
	conn.Close()
	return true
}

func (r *rig) send(command string) net.Conn {
	r.t.Helper()
	conn, err := net.Dial("unixpacket", r.path)
	must(r.t, err)
	r.t.Cleanup(func() { conn.Close() })
	must(r.t, conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = conn.Write(build.Whack(command))
	must(r.t, err)
	return conn
}

// answer reads as whack does, and reports whether the end was clean.
func answer(t *testing.T, conn net.Conn) (text string, clean bool) {
	t.Helper()
	var all strings.Builder
	for buf := make([]byte, 4096); ; {
		n, err := conn.Read(buf)
		all.Write(buf[:n])
		if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
			return all.String(), errors.Is(err, io.EOF)
		}
		must(t, err)
	}
}

func wantAnswer(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	if text, clean := answer(t, conn); text != want || !clean {
		t.Errorf("have %.100q, clean: %v; want %.100q", text, clean, want)
	}
}

func wantReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if text, clean := answer(t, conn); clean {
		t.Errorf("have a clean end after %.100q", text)
	}
}

func eventually(t *testing.T, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the condition never held")
		}
	}
}

// queue sends a request, and waits until it has its place in the line.
func (r *rig) queue(command string) net.Conn {
	r.t.Helper()
	tail := func() chan struct{} {
		r.Gate.mu.Lock()
		defer r.Gate.mu.Unlock()
		return r.last
	}
	before := tail()
	conn := r.send(command)
	eventually(r.t, func() bool { return tail() != before })
	return conn
}

func TestQueuedRequestsKeepTheirOrder(t *testing.T) {
	r := newRig(t)
	names := strings.Fields("a b c d e f g h")
	var conns []net.Conn
	for _, name := range names {
		conns = append(conns, r.queue("--name "+name+" --route"))
		r.queue("--name hung-up --route").Close()
		r.Queue()
	}
	r.open(func(conn net.Conn, request whack.Request) bool { return say(conn, "002 "+request.Name+"\n") })
	for i, conn := range conns {
		wantAnswer(t, conn, "002 "+names[i]+"\n")
	}
	r.wantCommitted(names...)
}

func TestInterruptedRequests(t *testing.T) {
	die := func(conn net.Conn, _ whack.Request) bool { return !say(conn, "000 half of it\n") }
	t.Run("one that is safe is repeated", func(t *testing.T) {
		r := newRig(t)
		dead := r.open(die)
		conn := r.send("--name c --psk --encrypt --host 198.18.0.1 --to --host 198.18.0.2")
		<-dead
		r.open(func(conn net.Conn, _ whack.Request) bool { return say(conn, "002 all of it\n") })
		wantAnswer(t, conn, "002 all of it\n")
		r.wantCommitted("c")
	})
	t.Run("but not on pluto after pluto", func(t *testing.T) {
		r := newRig(t)
		conn := r.send("--name c --psk --encrypt --host 198.18.0.1 --to --host 198.18.0.2")
		<-r.open(die)
		<-r.open(die)
		wantReset(t, conn)
		r.wantCommitted()
	})
	t.Run("an unknown one fails", func(t *testing.T) {
		r := newRig(t)
		r.open(die)
		wantReset(t, r.send("--fipsstatus"))
	})
}

func TestRefusingGate(t *testing.T) {
	r := newRig(t)
	waiting := r.queue("--status")
	r.Refuse(errors.New("no pluto"))
	wantReset(t, waiting)
	wantAnswer(t, r.send("--name c --delete"), "")
}

func TestOnlyAsynchronousClientsAreReleased(t *testing.T) {
	r := newRig(t)
	held := make(chan net.Conn, 1)
	r.open(func(conn net.Conn, _ whack.Request) bool {
		_, _ = io.WriteString(conn, "011 Enter passphrase:\n")
		held <- conn
		return true
	})
	interactive := r.send("--name typed --initiate")
	prompting := <-held
	wantAnswer(t, r.send("--name wedged --initiate --asynchronous"), "011 Enter passphrase:\n")
	eventually(t, func() bool { return len(r.Unanswered()) == 1 })
	(<-held).Close()
	eventually(t, func() bool { return len(r.Unanswered()) == 0 })

	_, err := io.WriteString(interactive, "secret")
	must(t, err)
	typed := make([]byte, 100)
	n, err := prompting.Read(typed)
	must(t, err)
	say(prompting, "002 "+string(typed[:n])+"\n")
	wantAnswer(t, interactive, "011 Enter passphrase:\n002 secret\n")
}

// Pluto answers nobody while it waits at a prompt, which may come at once or when the gate has already sent its probe.
func TestAPromptReachesItsClientThoughNoProbeIsAnswered(t *testing.T) {
	const question = "040 \"c\" #1: prompt for Username:\n"
	for _, after := range []time.Duration{0, 200 * time.Millisecond} {
		r := newRig(t)
		client, _ := r.startPluto(func(conn net.Conn, _ whack.Request) bool {
			time.Sleep(after)
			_, _ = io.WriteString(conn, question)
			typed := make([]byte, 100)
			n, _ := conn.Read(typed)
			return say(conn, "002 "+string(typed[:n])+"\n")
		})
		r.Open(session{r, client})
		conn := r.send("--name c --initiate")
		_, err := io.ReadFull(conn, make([]byte, len(question)))
		must(t, err)
		if !client.Prompting() {
			t.Error("the prompt is not known to be open")
		}
		_, err = io.WriteString(conn, "lab")
		must(t, err)
		wantAnswer(t, conn, "002 lab\n")
		if client.Prompting() {
			t.Error("the prompt stays open")
		}
	}
}

func TestSpoolLimits(t *testing.T) {
	var all spools
	fill := func(size int) *spool {
		s := all.add()
		_, _ = s.Write(make([]byte, size))
		return s
	}
	if err := fill(MaxReply+1).flush(io.Discard, true); err == nil || !strings.Contains(err.Error(), "32 MiB of the reply were left unread") {
		t.Errorf("an endless reply gives %v", err)
	}
	var hogs []*spool
	for range MaxBuffered / MaxReply {
		hogs = append(hogs, fill(MaxReply))
	}
	must(t, fill(smallReply).flush(io.Discard, true))
	must(t, fill(1<<20).flush(io.Discard, true))
	if err := hogs[0].flush(io.Discard, true); err == nil || !strings.Contains(err.Error(), "128 MiB of replies unread") {
		t.Errorf("after one reply too many, the oldest gives %v", err)
	}
	must(t, hogs[1].flush(io.Discard, true))
	for _, hog := range hogs {
		hog.close()
	}
	if all.total != 0 || len(all.long) != 0 {
		t.Errorf("%d bytes of %d replies are still counted", all.total, len(all.long))
	}
}

func TestAChangeThatIsNotStoredIsCarriedOutAndFails(t *testing.T) {
	r := newRig(t)
	r.unstored = errors.New("the disk is full")
	r.open(func(conn net.Conn, _ whack.Request) bool { return say(conn, "002 done\n") })
	wantAnswer(t, r.send("--status"), "002 done\n")
	if text, clean := answer(t, r.send("--name c --route")); clean || !strings.HasPrefix(text, "002 done\n") || !strings.Contains(text, "the disk is full") {
		t.Errorf("have %q, clean: %v", text, clean)
	}
	r.wantCommitted("c")
	r.Refuse(errors.New("pluto can't start"))
	wantReset(t, r.send("--name c --delete"))
}
