package test

import (
	"fmt"
	"strings"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

const (
	mainSecrets = "/etc/ipsec.secrets"
	aliceKey    = `@gateway @alice : PSK "the key of alice, long enough for any PRF"` + "\n"
	bobKey      = `@gateway @bob : PSK "the key of bob, long enough for any PRF"` + "\n"
)

// keysHeld counts the pre-shared keys that pluto has.
func (g *gateway) keysHeld() int {
	g.t.Helper()
	return strings.Count(g.whack("--listall"), ": PSK ")
}

func (g *gateway) wantKeys(want int) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if have := g.keysHeld(); have != want {
			return fmt.Errorf("pluto has %d keys; want %d", have, want)
		}
		return nil
	})
}

func (g *gateway) awaitProblemWith(code status.ProblemCode, text string) {
	g.t.Helper()
	g.awaitStatus(fmt.Sprintf("the problem %s: %s", code, text), func(s status.Status) bool {
		for _, p := range s.Problems {
			if p.Code == code && strings.Contains(p.Message, text) {
				return true
			}
		}
		return false
	})
}

func TestAnEmptiedSecretsFileIsNotApplied(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		late := section("late", "left=192.0.2.103", "right=192.0.2.2", "authby=secret", "auto=add")
		g.Write(configPath, late)
		g.supervise()
		pid := g.pluto()
		for _, file := range []string{mainSecrets, secretsPath} {
			whole := g.Read(file)
			g.Shell(": >" + file)
			g.awaitProblemWith(status.ProblemSecrets, file+" is empty")
			wantFailure(t, g.Try("pluto-supervisor", "reload"), file+" is empty")
			wantFailure(t, g.Try("pluto-supervisor", "restart"), file+" is empty")
			g.wantKeys(1)
			g.Write(file, whole)
			g.awaitNoProblem()
		}

		// This edit needs a new pluto, which would start without the keys.
		g.Shell(": >" + secretsPath)
		g.Write(configPath, "config setup\n\tuniqueids=no\n"+late)
		wantFailure(t, g.Try("pluto-supervisor", "reload"), secretsPath+" is empty")
		g.Write(configPath, late)

		g.Shell("ip addr add 192.0.2.103/24 dev eth0")
		g.awaitProblemWith(status.ProblemAddress, secretsPath+" is empty")
		g.wantKeys(1)
		g.wantSamePluto(pid)

		g.Write(secretsPath, "# no keys any more\n")
		g.awaitListening("192.0.2.103")
		g.wantKeys(0)
		g.awaitNoProblem()

		// Nothing can keep the keys through a crash, so the loss must show.
		g.Write(secretsPath, sharedKey)
		g.wantKeys(1)
		g.Shell(": >" + secretsPath)
		g.crash()
		g.awaitProblemWith(status.ProblemSecrets, "lacks some of its keys, because "+secretsPath+" is empty")
	})
}

func TestAControllerMayEmptyItsSecrets(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		for _, request := range []string{"--rereadsecrets", "--rereadall", "--listen"} {
			g.Write(secretsPath, sharedKey)
			g.reload(edit{})
			g.Shell(": >" + secretsPath)
			g.awaitProblemWith(status.ProblemSecrets, "is empty")
			g.whack(request)
			if keys, problems := g.keysHeld(), g.status().Problems; keys != 0 || len(problems) > 0 {
				t.Errorf("after %s pluto has %d keys, and the problems are %v", request, keys, problems)
			}
			g.reload(edit{})
		}

		// A controller doesn't wait between the two, and its empty file holds up no later change.
		g.Write(secretsPath, sharedKey)
		g.reload(edit{})
		g.Shell(": >" + secretsPath + "; " + whackPath + " --rereadsecrets")
		g.Write("/etc/ipsec.d/more.secrets", aliceKey+bobKey)
		g.wantKeys(2)
		g.awaitNoProblem()
	})
}

func TestAReloadFailsExactlyIfPlutoSkipsAKey(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise("--no-watch-secrets")
		both := aliceKey + bobKey
		g.Write("/etc/bob", bobKey)
		for name, c := range map[string]struct {
			text  string
			skips bool
		}{
			"plain":                   {both, false},
			"Windows line ends":       {strings.ReplaceAll("# keys\n"+both, "\n", "\r\n"), false},
			"no last line end":        {strings.TrimSpace(both), false},
			"indented comment":        {"  # keys\n\n" + both, false},
			"continued line":          {strings.ReplaceAll(both, " PSK", "\n\tPSK"), false},
			"short key":               {aliceKey + "@gateway @bob : PSK \"abc\"\n", false},
			"obsolete private key":    {": RSA \"gateway\"\n" + both, false},
			"first line indented":     {" " + both, true},
			"second line indented":    {aliceKey + "\t" + bobKey, true},
			"indented after include":  {"include /etc/bob\n " + aliceKey, true},
			"words after the key":     {aliceKey + strings.TrimSpace(bobKey) + " new\n", true},
			"mistyped kind":           {aliceKey + strings.Replace(bobKey, "PSK", "PKS", 1), true},
			"no space before the key": {aliceKey + strings.Replace(bobKey, "PSK ", "PSK", 1), true},
			"no colon":                {aliceKey + strings.Replace(bobKey, ":", "", 1), true},
			"curly quotes":            {aliceKey + "@gateway @bob : PSK “the key of bob”\n", true},
			"old Mac line ends":       {strings.ReplaceAll("# keys\n"+both, "\n", "\r"), true},
			"UTF-16":                  {"\xff\xfe" + strings.Join(strings.Split(both, ""), "\x00") + "\x00", true},
			"zeros over a line":       {aliceKey + "\x00\x00\x00\x00" + bobKey[4:], true},
		} {
			g.Write(secretsPath, c.text)
			result := g.Try("pluto-supervisor", "reload")
			skipped, failed, shows := g.keysHeld() < 2, result.Code != 0, hasProblem(g.status(), status.ProblemSecrets)
			if skipped != c.skips || failed != c.skips || shows != c.skips {
				t.Errorf("%s: skipped: %v, failed: %v, shows: %v; want all %v\n%s", name, skipped, failed, shows, c.skips, result.Output)
			}
			wantNoText(t, result.Output, "key of")
		}

		// Pluto holds the key, but for an identity that begins with the mark.
		g.Write(secretsPath, "\ufeff"+both)
		wantFailure(t, g.Try("pluto-supervisor", "reload"), secretsPath+":1", "byte order mark")

		g.Write(secretsPath, " "+both)
		wantFailure(t, g.Try("pluto-supervisor", "reload"), secretsPath, "indented")
		g.crash()
		g.awaitProblemWith(status.ProblemSecrets, "indented")
	})
}
