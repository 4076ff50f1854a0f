package test

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

var (
	settingPattern   = regexp.MustCompile(`(?m)\b(ddos-mode|ikebuf|msg_errqueue|global-redirect|global-redirect-to)=\S+|^(000 )?debug:? .*`)
	replyCodePattern = regexp.MustCompile(`(?m)^\d{3} `)
	// In whack's help, an impairment's line is followed by indented ones for its values.
	impairmentPattern = regexp.MustCompile(`(?m)^(\S+): .*\n((?: .*\n)*)`)
	keywordPattern    = regexp.MustCompile(`^    ([\w-]+)`)
)

// settings is what pluto itself says of all that whack can set, spelt alike for both versions.
func (g *gateway) settings() string {
	g.t.Helper()
	found := settingPattern.FindAllString(g.whack("--status"), -1)
	text := strings.Join(found, "\n") + "\n" + strings.ReplaceAll(g.whack("--impair", "list"), "_", "-")
	return replyCodePattern.ReplaceAllString(strings.ReplaceAll(text, ",\n", "\n"), "")
}

// keyArgs are whack's for a public key.
var keyArgs = strings.TrimSpace(strings.TrimPrefix(keyCommand("@settings", 1, ""), whackPath))

// whackEach sends each command as one request. Since 5.3 a request does one thing, so there each part between plus signs gets its own.
func (g *gateway) whackEach(commands ...string) {
	g.t.Helper()
	for _, command := range commands {
		parts := strings.Split(command, " + ")
		if !g.hasAtLeast(5, 3) {
			parts = []string{strings.Join(parts, " ")}
		}
		for _, part := range parts {
			g.whack(strings.Fields(part)...)
		}
	}
}

// wantSameAfterCrash returns the settings of the new pluto.
func (g *gateway) wantSameAfterCrash(after string) string {
	g.t.Helper()
	before := g.settings()
	g.crash()
	now := g.settings()
	if diff := cmp.Diff(before, now); diff != "" {
		g.t.Errorf("after %s, pluto came back different:\n%s", after, diff)
	}
	if shown := g.status(); hasProblem(shown, status.ProblemReplay) {
		g.t.Errorf("after %s, have %v", after, shown.Problems)
	}
	return now
}

// storedSettings counts those of the ledger, which a new supervisor writes anew with a line for each.
func (g *gateway) storedSettings() int {
	g.t.Helper()
	g.daemon.Stop(syscall.SIGKILL)
	g.supervise()
	return strings.Count(g.Read("/run/pluto/state/ledger"), `{"set":`)
}

func TestEverySettingOutlastsPluto(t *testing.T) {
	withoutESP(t)
	const toggle = "--ike-socket-errqueue-toggle"
	for name, c := range map[string]struct{ setup, commands, want []string }{
		"each": {
			commands: []string{
				"--ddos-busy", "--ike-socket-bufsize 49152", toggle, "--global-redirect-to 192.0.2.7,192.0.2.8", "--global-redirect auto",
				"--debug cpu-usage", "--impair revival", "--impair ke-payload:omit", "--impair ike-initiator-spi:7",
			},
			want: []string{
				"ddos-mode=busy", "ikebuf=49152", "msg_errqueue=no", "global-redirect=auto", "global-redirect-to=192.0.2.7,192.0.2.8",
				"cpu-usage", "revival", "ke-payload", "ike-initiator-spi",
			},
		},
		"together": {
			commands: []string{
				keyArgs + " + --ddos-unlimited + --global-redirect yes --global-redirect-to 192.0.2.7 + --impair revival --impair bust-mi2 + " + toggle,
				"--name c --psk --encrypt --host 192.0.2.1 --to --host 192.0.2.9 + --global-redirect-to 192.0.2.55 + " + toggle,
				"--debug cpu-usage + --global-redirect-to 192.168.100.1 + --no-impair bust-mi2 + " + toggle,
			},
			want: []string{"ddos-mode=unlimited", "msg_errqueue=no", "global-redirect=yes", "global-redirect-to=192.168.100.1", "revival", "cpu-usage"},
		},
		"off": {
			setup:    []string{"global-redirect=yes", "global-redirect-to=192.0.2.6", "plutodebug=cpu-usage"},
			commands: []string{"--global-redirect no", "--debug none"},
			want:     []string{"global-redirect=no", "global-redirect-to=192.0.2.6"},
		},
		"undone": {
			commands: []string{"--ddos-busy", toggle, "--impair revival", "--ddos-auto", toggle, "--impair none", "--impair bust-mi2"},
			want:     []string{"ddos-mode=auto", "msg_errqueue=yes", "bust-mi2"},
		},
		"moved": {
			commands: []string{"--global-redirect-to 192.0.2.7", "--global-redirect yes", "--global-redirect-to 192.0.2.8", "--global-redirect-to 192.0.2.7"},
			want:     []string{"global-redirect=yes", "global-redirect-to=192.0.2.7"},
		},
		"refused": {
			commands: []string{"--global-redirect yes", "--global-redirect-to 192.0.2.7"},
			want:     []string{"global-redirect=no", "global-redirect-to=192.0.2.7"},
		},
		"config": {
			setup:    []string{"ddos-mode=busy", "ike-socket-errqueue=no", "global-redirect=yes", "global-redirect-to=192.0.2.6"},
			commands: []string{"--ddos-auto", toggle, "--global-redirect-to=", "--global-redirect-to 192.0.2.7"},
			want:     []string{"ddos-mode=auto", "msg_errqueue=yes", "global-redirect=no", "global-redirect-to=192.0.2.7"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, v lab.System) {
				g := alone(t, v)
				g.setup(c.setup...)
				g.supervise()
				g.whackEach(c.commands...)
				wantText(t, g.settings(), c.want...)
				keys, loaded := g.publicKeys(), g.loaded()
				g.wantSameAfterCrash(name)
				if diff := cmp.Diff(keys, g.publicKeys()) + cmp.Diff(loaded, g.loaded()); diff != "" {
					t.Errorf("what came with the settings is different:\n%s", diff)
				}
			})
		})
	}
}

func TestRepeatedSettingsDoNotPileUp(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		for i := range 4 {
			g.whackEach(
				fmt.Sprint("--ddos-busy + --ike-socket-errqueue-toggle --ike-socket-bufsize ", 60000+i),
				fmt.Sprint("--global-redirect yes --global-redirect-to 192.0.2.", 10+i),
				fmt.Sprint("--impair ike-initiator-spi:", 1+i),
			)
		}
		wantNoText(t, g.metrics(), `operation="set"`, `+set"`)
		before := g.settings()
		if n := g.storedSettings(); n != 5 {
			t.Errorf("the ledger has %d settings, want a DDoS mode, a size, a destination, a redirect mode and an impairment", n)
		}
		if diff := cmp.Diff(before, g.settings()); diff != "" {
			t.Errorf("a new supervisor's pluto is different:\n%s", diff)
		}
	})
}

func TestOneOffActionsAreNotReplayed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		actions := []string{"initiate-v2-liveness:777", "send-keepalive:777", "drop-incoming:1", "event-v2-rekey:777", "list"}
		if v.Name == lab.V5.Name {
			actions = []string{"initiate_v2_liveness:777", "send_keepalive:777", "drop_inbound:1", "trigger_v2_rekey:777", "trigger_revival:777", "list"}
		}
		g.whackEach("--impair " + strings.Join(actions, " --impair "))
		if n := g.storedSettings(); n != 0 {
			t.Errorf("the ledger has %d settings", n)
		}

		// Pluto logs that it has no such state each time that it is asked to act on one.
		const missing = "#777"
		g.whackEach("--debug cpu-usage + --impair revival --impair send-keepalive:777", keyArgs+" + --impair send-keepalive:777")
		g.awaitLog(g.daemon, missing)
		g.storedSettings()
		wantText(t, g.settings(), "cpu-usage", "revival")
		wantNoText(t, g.daemon.Output(), missing)
	})
}

// Whack's help is all that tells the two kinds of impairment apart. Pluto lists those that it keeps as settings.
func TestEveryImpairmentThatPlutoListsOutlastsIt(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		for _, entry := range impairmentPattern.FindAllStringSubmatch(g.whack("--impair", "help"), -1) {
			name, details := entry[1], entry[2]
			value := ""
			if keyword := keywordPattern.FindStringSubmatch(details); keyword != nil {
				value = ":" + keyword[1]
			} else if details != "" {
				value = ":777"
			}
			// The first would fire one of pluto's timers, and the second slow down its start.
			if name != "trigger" && name != "helper_thread_delay" {
				g.whack("--impair", name+value)
			}
		}
		if n := strings.Count(g.wantSameAfterCrash("every impairment"), "\n"); n < 60 {
			t.Errorf("the scenario is not as meant: pluto lists %d settings", n)
		}
	})
}

// Pluto doesn't list these, but says what it was when it is set again. 4.10 has none of the kind.
func TestABlockOfMessagesOutlastsPluto(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V5)
	g.supervise()
	g.whack("--impair", "block_inbound")
	g.crash()
	wantText(t, g.whack("--no-impair", "block_inbound"), "yes -> no")
}

// In 5.2's request the destination can't be told from an identity of the same length.
func TestADestinationThatCannotBeReadIsNamed(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.Debian5)
	g.supervise()
	g.whackEach("--name c --psk --encrypt --host 192.0.2.1 --to --host 192.0.2.9 --id @the-other --global-redirect-to 192.0.2.55")
	g.crash()
	wantText(t, g.Run("pluto-supervisor", "status"), "lacks 1 of the public keys and other settings")
	wantNoText(t, g.settings(), "the-other")
}

// On 5.3 and later these settings would be named as lost, since their whack takes no command that has several.
func TestSettingsOutlastAnUpgrade(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V4)
	g.supervise()
	g.whackEach(
		"--ddos-busy --ike-socket-bufsize 70000 --ike-socket-errqueue-toggle --impair revival --impair bust-mi2 --debug cpu-usage",
		"--global-redirect-to 192.0.2.7 --global-redirect yes", "--ddos-unlimited", "--no-impair bust-mi2",
	)
	g.Upgrade(lab.Debian5)
	g.Run("pluto-supervisor", "restart")
	now := g.settings()
	wantText(t, now, "ddos-mode=unlimited", "ikebuf=70000", "msg_errqueue=no", "global-redirect=yes", "global-redirect-to=192.0.2.7", "revival", "cpu-usage")
	wantNoText(t, now, "bust-mi2")

	// The new build's requests replace those that were encoded again.
	g.whackEach("--ike-socket-errqueue-toggle", "--no-impair revival")
	wantText(t, g.wantSameAfterCrash("the upgrade"), "msg_errqueue=yes")
}
