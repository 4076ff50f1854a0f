package pluto

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
)

type listener struct {
	debugging bool
	failures  []whack.Failure
}

func (*listener) Established(whack.Established) {}
func (*listener) Installing(string)             {}
func (*listener) GivenUp(string)                {}
func (l *listener) Failed(f whack.Failure)      { l.failures = append(l.failures, f) }
func (l *listener) Debugging() bool             { return l.debugging }

// logged has a pluto write to its pipe and to a log file that has an earlier pluto's last words, and end.
func logged(t *testing.T, l *listener, piped, filed string) (ending Ending, relayed string) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	const earlier = "FATAL ERROR: of an earlier pluto\n"
	path := t.TempDir() + "/log"
	must(os.WriteFile(path, []byte(earlier), 0o600))
	watcher, err := watch.New(func() time.Duration { return time.Hour })
	must(err)
	defer watcher.Close()
	tail := watcher.Tail(path)
	reader, writer, err := newLogPipe(path)
	must(err)

	var out strings.Builder
	log := newPlutoLog(hclog.New(&hclog.LoggerOptions{Output: &out, DisableTime: true, IndependentLevels: true}), l, false)
	ended := make(chan struct{})
	must(os.WriteFile(path, []byte(earlier+filed), 0o600))
	go log.follow(reader, tail, ended)
	_, err = writer.WriteString(piped)
	must(err)
	writer.Close()
	close(ended)
	<-log.done
	return log.ending(proc.Exit{}), out.String()
}

func TestTheFatalLineOutlastsTheTeardown(t *testing.T) {
	const fatal, stamp = `"c" #1: FATAL ERROR: audit log failed`, "Mar  3 10:11:12.123456: "
	teardown := strings.Repeat(`"c": deleting connection`+"\n", 1000)
	for name, tt := range map[string]struct{ piped, filed, want string }{
		"on the pipe": {fatal + "\n" + teardown, "", fatal},
		"in the file": {"", stamp + fatal + "\n" + teardown, fatal},
		"nowhere":     {"", teardown, ""},
	} {
		if ending, _ := logged(t, &listener{}, tt.piped, tt.filed); ending.Fatal != tt.want {
			t.Errorf("%s: have %q; want %q", name, ending.Fatal, tt.want)
		}
	}
}

func TestLinesGetTheirLevels(t *testing.T) {
	const piped = `Starting Pluto (Libreswan Version 5.2)
testing AES_CBC:
warning: dnssec= ignored
"c": added IKEv2 connection
addconn: "c": added IKEv2 connection
| a key
"c" #1: IKE SA authentication request rejected by peer: AUTHENTICATION_FAILED
ERROR: "c" #2: netlink response for Add SA esp.1@192.0.2.2: Protocol not supported (errno 93)
`
	const want = `[INFO]  pluto: Starting Pluto (Libreswan Version 5.2)
[WARN]  pluto: warning: dnssec= ignored
[INFO]  pluto: "c": added IKEv2 connection
[DEBUG] pluto: | a key
[WARN]  pluto: "c" #1: IKE SA authentication request rejected by peer: AUTHENTICATION_FAILED
[ERROR] pluto: ERROR: "c" #2: netlink response for Add SA esp.1@192.0.2.2: Protocol not supported (errno 93)
`
	ending, have := logged(t, &listener{debugging: true}, piped, "")
	if have != want || strings.Contains(strings.Join(ending.Log, "\n"), "a key") {
		t.Errorf("have\n%swant\n%sand the evidence %q", have, want, ending.Log)
	}
	if _, have := logged(t, &listener{}, piped, ""); strings.Contains(have, "DEBUG") {
		t.Errorf("without debugging, have\n%s", have)
	}
}

func TestAFailureInTheFileIsHeardAndNotRelayed(t *testing.T) {
	const line = `"c" #1: IKE_AUTH response rejected Child SA with TS_UNACCEPTABLE`
	l := &listener{}
	_, relayed := logged(t, l, "", strings.Repeat("x", 3*longestLine)+"\nMar 13 10:11:12.123456: "+line+"\n")
	if len(l.failures) != 1 || l.failures[0].Line != line || l.failures[0].Reason != whack.Selectors || relayed != "" {
		t.Errorf("have %+v, and relayed %q", l.failures, relayed)
	}
}

func TestAPeersControlCharactersDoNotReachATerminal(t *testing.T) {
	var framer writeFramer
	m, _ := framer.add([]byte("peer ID is '@\u00e4\x1b[31m\r\n\u009b'\tend\n"))
	if want := `peer ID is '@ä\x1b[31m\r\n\u009b'` + "\tend"; m.text != want {
		t.Errorf("have %q, want %q", m.text, want)
	}
}
