package whack_test

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

func eachBuild(t *testing.T, test func(t *testing.T, b *whacktest.Build)) {
	t.Helper()
	for _, b := range whacktest.Builds() {
		t.Run(string(b.Version), func(t *testing.T) { test(t, b) })
	}
}

func parse(t *testing.T, b *whacktest.Build, data []byte) whack.Request {
	t.Helper()
	r, err := b.Protocol.Parse(data)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestCalibrationLearnsEachLayout(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		if packets := b.Protocol.Network() == "unixpacket"; packets != b.Version.AtLeast(5, 4) {
			t.Errorf("the socket is taken for %s", b.Protocol.Network())
		}
		for command, want := range map[string]string{
			"--name c --psk --encrypt --host 198.18.0.1 --to --host 198.18.0.2": `add "c"`,

			"--name c --delete":                  `delete "c"`,
			"--name c --route":                   `route "c"`,
			"--name c --unroute":                 `unroute "c"`,
			"--name c --terminate":               `down "c"`,
			"--name c --initiate":                `initiate "c"`,
			"--name c --initiate --asynchronous": `initiate+asynchronous "c"`,
			"--shutdown --leave-state":           "shutdown+leave-state",
			"--debug base":                       "debug",
			"--ddos-auto":                        "set",
			"--ike-socket-errqueue-toggle":       "listen+set",
			"--deletestate 1":                    "other",
			"--fipsstatus":                       "other",
		} {
			if r := parse(t, b, b.Whack(command)); r.String() != want {
				t.Errorf("%s reads as %v, want %s", command, r, want)
			}
		}
	})
}

// However auto= travels, it comes to the same operations, and a definition that is replayed has none of them.
func TestAutoMeansTheSameOnEachBuild(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		plain := b.Addconn("c", libreswan.AutoAdd)[0]
		for auto, want := range map[libreswan.Auto]whack.Op{libreswan.AutoAdd: 0, libreswan.AutoRoute: whack.Route, libreswan.AutoStart: whack.Initiate} {
			requests := b.Addconn("c", auto)
			var asked whack.Op
			for _, data := range requests {
				asked |= parse(t, b, data).Ops
			}
			if have := asked &^ (whack.Delete | whack.Async); have != whack.Add|whack.Replace|want {
				t.Errorf("auto=%s asks for %v", auto, have)
			}
			add := parse(t, b, requests[0])
			if !b.Protocol.Same(b.Protocol.Definition(add), plain) || !b.Protocol.Same(b.Protocol.OnlyLoading(add), plain) {
				t.Errorf("what is left of auto=%s differs from auto=add", auto)
			}
		}
	})
}

func TestOurRequestsAreWhacksOwn(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		const host = "2001:db8::1"
		want := b.Whack("--name c --initiate --asynchronous --remote-host " + host)
		if have := b.Protocol.Request(whack.Initiate, "c", host).Bytes; !bytes.Equal(have, want) {
			t.Errorf("have %q, want %q", have, want)
		}
		for _, name := range []string{strings.Repeat("long", 100), "192.0.2.9", "calibration", "a\"b\n\xff"} {
			r := parse(t, b, b.Protocol.Request(whack.Initiate, name, host).Bytes)
			if r.Name != name || b.Protocol.RemoteHost(r).String() != host || !bytes.Equal(b.Protocol.Renamed(r, "c"), want) {
				t.Errorf("for %q, have %q", name, r.Bytes)
			}
		}
	})
}

func TestEachSettingGetsARequestOfItsOwn(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		for command, option := range map[string]string{
			"--ddos-auto": "ddos-mode", "--debug base": whack.OptionDebug, "--global-redirect yes": "global-redirect",
			"--global-redirect-to=": "global-redirect-to", "--global-redirect-to 192.0.2.7": "global-redirect-to",
			"--ike-socket-bufsize 65535": "ike-socket-bufsize", "--ike-socket-errqueue-toggle": "ike-socket-errqueue-toggle",
		} {
			r := parse(t, b, b.Whack(command))
			if s, ok := b.Protocol.SettingOf(r, option); !ok || !bytes.Equal(s.Bytes, r.Bytes) || len(b.Protocol.Settings(r)) != 1 {
				t.Errorf("%s makes %d settings, and has its own among them: %v", command, len(b.Protocol.Settings(r)), ok)
			}
		}
	})
}

func TestAKeyHasItsIdentityAndReplacesTheLast(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		const command = "--keyid @calibration --pubkeyrsa 0x0103c5"
		key := func(more string) whack.Setting { return b.Protocol.KeySetting(parse(t, b, b.Whack(command+more))) }
		if id := b.Protocol.KeyID(parse(t, b, b.Whack(command))); string(id) != "@calibration" {
			t.Errorf("the identity is %q", id)
		}
		first, second, added := key(""), key("c7"), key(" --addkey")
		if second.Group != first.Group || second.Overrides != whack.OverridesAll || added.Group != first.Group || added.Overrides != 0 {
			t.Errorf("have the groups %s, %s and %s, overriding %x and %x", first.Group, second.Group, added.Group, second.Overrides, added.Overrides)
		}
	})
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
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		whole := b.Whack("--name c --route")
		// A packet arrives whole or not at all, so only a stream's request need show its own end.
		if b.Protocol.Network() == "unix" {
			for n := range whole {
				if _, err := b.Protocol.Parse(whole[:n]); !errors.Is(err, whack.ErrIncomplete) {
					t.Errorf("%d of %d bytes give %v", n, len(whole), err)
				}
			}
		}
		whole[0]++
		if _, err := b.Protocol.Parse(whole); !errors.Is(err, whack.ErrForeign) {
			t.Errorf("another magic number gives %v", err)
		}
	})
}

func FuzzParse(f *testing.F) {
	builds := whacktest.Builds()
	for i, b := range builds {
		for _, request := range [][]byte{b.Add("c"), b.Addconn("c", libreswan.AutoStart)[0], b.Whack("--ddos-auto"), b.Whack("--debug base")} {
			f.Add(uint8(i), request)
		}
	}
	f.Fuzz(func(t *testing.T, build uint8, data []byte) {
		p := builds[int(build)%len(builds)].Protocol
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
