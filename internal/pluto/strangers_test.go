package pluto

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

// A witness notes all that the log tells of connections other than the stranger's own, "template".
// Established is left out: it counts only with an SPI that the kernel has.
type witness struct{ heard []string }

func (w *witness) note(what, name string) {
	if name != "template" && name != "" {
		w.heard = append(w.heard, name+": "+what)
	}
}

func (*witness) Established(whack.Established) {}
func (*witness) Debugging() bool               { return false }
func (w *witness) Installing(name string)      { w.note("installing", name) }
func (w *witness) GivenUp(name string)         { w.note("given up", name) }
func (w *witness) Failed(f whack.Failure)      { w.note(string(f.Reason), f.Name) }

// A carrier takes pluto's messages to the log in one of the ways that there are.
type carrier func(t *testing.T, messages []string, log *plutoLog)

// overThePipe writes each message in pieces of that size.
func overThePipe(piece int) carrier {
	return func(t *testing.T, messages []string, log *plutoLog) {
		reader, writer, err := newLogPipe("")
		if err != nil || !reader.framed {
			t.Fatalf("no pipe in packet mode: %v", err)
		}
		go log.follow(reader, nil, nil)
		for _, text := range messages {
			for write := range slices.Chunk([]byte(text+"\n"), piece) {
				if _, err := writer.Write(write); err != nil {
					t.Error(err)
				}
			}
		}
		writer.Close()
		<-log.done
	}
}

// asLines is for a log file, with timestamps in that layout.
func asLines(layout string) carrier {
	return func(_ *testing.T, messages []string, log *plutoLog) {
		var framer lineFramer
		now := time.Date(2030, 3, 3, 10, 14, 59, 980e6, time.UTC)
		for _, text := range messages {
			now = now.Add(time.Millisecond)
			for line := range strings.SplitSeq(now.In(time.FixedZone("", 5*3600+45*60)).Format(layout)+text, "\n") {
				m := framer.add(line, now.Add(10*time.Millisecond))
				log.relay(log.take(m), m.text)
			}
		}
		close(log.done)
	}
}

const stampLayout = "Jan _2 15:04:05.000000: "

var carriers = map[string]carrier{
	"whole writes": overThePipe(4096), "writes in pieces": overThePipe(libcPiece), "a file": asLines(stampLayout), "a file without times": asLines(""),
}

// tell gives what the log makes of a build's recorded one, with that ID for the caller, and a failure of "second" at its end.
func tell(t *testing.T, b *whacktest.Build, carry carrier, id string) (heard []string, relayed, fatal string) {
	t.Helper()
	var messages []string
	for line := range strings.Lines(b.File("log.txt")) {
		if strings.Contains(line, "'@caller'") {
			messages = append(messages, whacktest.Fitted("|       id: "+id+" -> @gateway"))
		}
		messages = append(messages, whacktest.Fitted(strings.Replace(strings.TrimSuffix(line, "\n"), "'@caller'", "'@"+id+"'", 1)))
	}
	messages = append(messages, `"second" #4: IKE_AUTH response rejected Child SA with TS_UNACCEPTABLE`)
	var out strings.Builder
	var w witness
	log := newPlutoLog(hclog.New(&hclog.LoggerOptions{Output: &out, DisableTime: true, IndependentLevels: true}), &w, false)
	carry(t, messages, log)
	return w.heard, out.String(), log.ending(proc.Exit{Signal: unix.SIGABRT}).Fatal
}

func wantSameStory(t *testing.T, b *whacktest.Build, way, id string) {
	t.Helper()
	want, plainLog, _ := tell(t, b, carriers["a file"], "caller")
	have, relayed, fatal := tell(t, b, carriers[way], id)
	if way == "a file without times" { // which can't vouch for the lines just behind an ID, so some news may be missing
		want = slices.DeleteFunc(want, func(news string) bool { return !slices.Contains(have, news) })
	}
	if diff := cmp.Diff(want, have, cmpopts.EquateEmpty()); diff != "" || fatal != "" {
		t.Fatalf("%s, with the ID %q: fatal: %q\n%s", way, id, fatal, diff)
	}
	for line := range strings.Lines(plainLog) {
		if own, _, _ := strings.Cut(line, "caller'"); !strings.Contains(relayed, own) {
			t.Fatalf("%s, with the ID %q: the log lacks %s", way, id, own)
		}
	}
	if way == "whole writes" && strings.Count(relayed, "\n") != strings.Count(plainLog, "\n") {
		t.Fatalf("with the ID %q the log has other lines than pluto's:\n%s", id, relayed)
	}
}

func TestNoIDChangesWhatTheLogTells(t *testing.T) {
	for _, b := range whacktest.Builds() {
		t.Run(string(b.Version), func(t *testing.T) {
			random, lines := rand.New(rand.NewPCG(3, 4)), strings.Split(b.File("log.txt"), "\n")
			if heard, _, _ := tell(t, b, carriers["a file"], "caller"); !slices.Contains(heard, "second: selectors") {
				t.Fatalf("the plain log tells only %q", heard)
			}
			for way := range carriers {
				wantSameStory(t, b, way, "a: | b")
			}
			for range 15 {
				id := whacktest.Hostile(random, lines, 1000)
				for way := range carriers {
					wantSameStory(t, b, way, id)
				}
			}
		})
	}
}

func TestANewlineAtTheEndOfAPieceForgesNothing(t *testing.T) {
	for padding := range libcPiece {
		for _, forged := range []string{`"first" #2: authentication failed`, "FATAL ERROR: x", `"template"[1] 192.0.2.2 #5: FATAL ERROR: x`} {
			wantSameStory(t, whacktest.Version("5.2"), "writes in pieces", strings.Repeat("x", padding)+"\n"+forged)
		}
	}
}

func TestWhatAForgedTimestampGains(t *testing.T) {
	now := time.Date(2030, 3, 3, 10, 0, 0, 0, time.UTC)
	for off, want := range map[time.Duration]origin{
		-time.Microsecond: doubtful, 5 * time.Millisecond: timely, 11 * time.Millisecond: doubtful, time.Minute: doubtful,
	} {
		var framer lineFramer
		read := now.Add(10 * time.Millisecond)
		framer.add(now.Format(stampLayout)+`"t"[1] 192.0.2.2 #5: Peer ID is '@x`, read)
		m := framer.add(now.Add(off).Format(stampLayout)+`"c" #1: deleting IKE SA (sent IKE_AUTH request)`, read)
		var w witness
		newPlutoLog(hclog.NewNullLogger(), &w, false).take(m)
		if m.origin != want || len(w.heard) > 0 {
			t.Errorf("off by %v: have the origin %d and the news %q; want %d and none", off, m.origin, w.heard, want)
		}
	}
}

func TestAFatalLineExplainsNoKillFromOutside(t *testing.T) {
	const fatal = "FATAL ERROR: x"
	for exit, want := range map[proc.Exit]string{{Code: 1}: fatal, {Signal: unix.SIGABRT}: fatal, {Signal: unix.SIGSEGV}: fatal, {Signal: unix.SIGKILL}: ""} {
		log := newPlutoLog(hclog.NewNullLogger(), &witness{}, false)
		overThePipe(libcPiece)(t, []string{fatal}, log)
		if have := log.ending(exit).Fatal; have != want {
			t.Errorf("%v: have %q; want %q", exit, have, want)
		}
	}
}

func FuzzStrangersInTheLog(f *testing.F) {
	f.Add(uint8(0), "x\n\"first\" #2: authentication failed\nFATAL ERROR: x")
	f.Add(uint8(3), "x: | y\n| z")
	f.Fuzz(func(t *testing.T, build uint8, id string) {
		b := whacktest.Builds()[int(build)%len(whacktest.Builds())]
		for _, way := range []string{"whole writes", "writes in pieces", "a file without times"} {
			wantSameStory(t, b, way, id)
		}
	})
}
