package whack_test

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

func TestMain(m *testing.M) {
	whacktest.Main()
	os.Exit(m.Run())
}

func TestCalibrationLearnsAnUnknownLayout(t *testing.T) {
	p := whacktest.Protocol(t)
	if p.Network() != "unixpacket" {
		t.Errorf("the socket is taken for %s", p.Network())
	}
	for command, want := range map[string]string{
		"--psk --name c":                     `add "c"`,
		"--name c --delete":                  `delete "c"`,
		"--name c --initiate":                `initiate "c"`,
		"--name c --initiate --asynchronous": `initiate+asynchronous "c"`,
		"--shutdown --leave-state":           "shutdown+leave-state",
		"--debug base":                       "debug",
		"--ddos-auto":                        "set",
		"--ike-socket-errqueue-toggle":       "listen+set",
		"--deletestate":                      "other",
		"--fipsstatus":                       "other",
		"--remote-host h --fipsstatus":       "other",
	} {
		if r, err := p.Parse(whacktest.Encode(strings.Fields(command)...)); err != nil || r.String() != want {
			t.Errorf("%s reads as %v, %v; want %s", command, r, err, want)
		}
	}
}

func TestOurRequestsAreWhacksOwn(t *testing.T) {
	p := whacktest.Protocol(t)
	for _, name := range []string{"c", strings.Repeat("long", 100), "192.0.2.9", "calibration", "a\"b\n\xff"} {
		want := whacktest.Encode("--name", name, "--initiate", "--asynchronous", "--remote-host", "2001:db8::1")
		if have := p.Request(whack.Initiate, name, "2001:db8::1").Bytes; !bytes.Equal(have, want) {
			t.Errorf("for %q, have %q, want %q", name, have, want)
		}
	}
}

func TestEachSettingGetsARequestOfItsOwn(t *testing.T) {
	p := whacktest.Protocol(t)
	r, err := p.Parse(whacktest.Encode("--ddos-auto", "--debug", "base", "--remote-host", "h"))
	if err != nil {
		t.Fatal(err)
	}
	for option, alone := range map[string][]string{"ddos-mode": {"--ddos-auto"}, whack.OptionDebug: {"--debug", "base"}, "": {"--debug", "base"}} {
		if s, ok := p.SettingOf(r, option); !ok || !bytes.Equal(s.Bytes, whacktest.Encode(alone...)) {
			t.Errorf("for %q, have %+v", option, s)
		}
	}
	if s, ok := p.SettingOf(r, "global-redirect"); ok {
		t.Errorf("an option that whack lacks gives %+v", s)
	}
}

// The main operation is a label of the metrics.
func TestASettingLeavesTheMainOperation(t *testing.T) {
	for ops, want := range map[whack.Op]string{whack.Set: "other", whack.Set | whack.Listen: "listen", whack.Set | whack.Async: "other"} {
		if have := ops.Main().String(); have != want {
			t.Errorf("%v counts as %s, want %s", ops, have, want)
		}
	}
}

func TestPartsAndStrangersAreNoRequests(t *testing.T) {
	p := whacktest.Protocol(t)
	whole := whacktest.Encode("--psk", "--name", "c")
	for n := range whole {
		if _, err := p.Parse(whole[:n]); !errors.Is(err, whack.ErrIncomplete) {
			t.Errorf("%d of %d bytes give %v", n, len(whole), err)
		}
	}
	whole[0]++
	if _, err := p.Parse(whole); !errors.Is(err, whack.ErrForeign) {
		t.Errorf("another magic number gives %v", err)
	}
}

func FuzzParse(f *testing.F) {
	p := whacktest.Protocol(f)
	f.Add(whacktest.Encode("--psk", "--name", "c"))
	f.Add(whacktest.Encode("--keyid", "k"))
	f.Add(whacktest.Encode("--ddos-busy", "--debug", "base"))
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := p.Parse(data)
		if err != nil {
			return
		}
		if strings.Contains(r.Name, "\x00") || len(p.Definition(r)) > len(data) || !p.Same(data, data) || len(p.KeyID(r)) > len(data) || len(p.KeySetting(r).Bytes) > len(data) {
			t.Errorf("%q reads as %v", data, r)
		}
		for _, s := range p.Settings(r) {
			if alone, err := p.Parse(s.Bytes); err != nil || len(p.Settings(alone)) != 1 {
				t.Errorf("%q has a setting that reads as %v, %v", data, alone, err)
			}
		}
	})
}

func FuzzReply(f *testing.F) {
	f.Add("002 \"c\": added IKEv2 connection\n020 attempt to redefine\n025\n")
	f.Fuzz(func(t *testing.T, text string) {
		_ = whack.Reply(text).Err()
		line := whack.Line(whack.CodeClientProblem, text)
		if strings.Count(string(line), "\n") != 1 || len(line) > 4000 || line.Err() == nil {
			t.Errorf("%q makes the error line %q", text, line)
		}
	})
}
