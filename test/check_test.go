package test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios are about finding what is wrong with a config before it is applied.

func (g *gateway) check(args ...string) (result status.Check, code int) {
	g.t.Helper()
	r := g.Try("sh", "-c", "pluto-supervisor check --json 2>/dev/null "+strings.Join(args, " "))
	if err := json.Unmarshal([]byte(r.Output), &result); err != nil {
		g.t.Fatalf("%s: check exits with %d and prints %q: %v", g.Name, r.Code, r.Output, err)
	}
	return result, r.Code
}

func TestCheckDryRunAndReloadAgreeOnEachFault(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		const draft, secrets = "/etc/ipsec.d/zz.conf", "/etc/ipsec.d/zz.secrets"
		g.Write(configPath, p.apart("c", 0, "auto=ondemand"))
		for depth := range 13 {
			g.Write(fmt.Sprint("/etc/deep/", depth), fmt.Sprintf("include /etc/deep/%d\n", depth+1))
		}
		g.Write("/etc/deep/13", p.apart("d", 1))
		g.supervise("--no-watch-secrets")
		before, listed := g.settled(), g.listing()

		for name, c := range map[string]struct {
			file, text string
			// kind is empty where the versions differ.
			kind  status.FaultKind
			line  int
			words string
		}{
			"a typo":            {draft, p.apart("d", 1) + "\tlefft=1\n", status.FaultStart, 12, "lefft"},
			"a version line":    {draft, "version 2.0\n" + p.apart("d", 1), status.FaultStart, 1, "syntax error"},
			"a byte order mark": {draft, "\ufeff" + p.apart("d", 1), status.FaultStart, 1, "begins with a byte order mark"},
			"too many includes": {draft, "include /etc/deep/0\n", "", 0, "inclusion depth"},
			"a second section":  {draft, "\n" + p.apart("c", 1), status.FaultIgnored, 2, "defined at " + configPath + ":1 already"},
			"a cipher":          {draft, p.apart("d", 1, "esp=aes_gcm257"), status.FaultConnection, 1, "257"},
			"a certificate":     {draft, p.apart("d", 1, "authby=rsasig", "leftcert=nope"), status.FaultConnection, 1, "ipsec import"},
			"the same subnets":  {draft, p.apart("d", 0, "auto=ondemand", "right=192.0.2.3"), status.FaultRoute, 1, "can route only one"},
			"an unended secret": {secrets, "@x @y : PSK \"never closed\n", status.FaultSecret, 0, secrets},
			"an unusable setup": {draft, "config setup\n\tnssdir=/dev/null/nss\n", status.FaultStart, 0, "/dev/null/nss"},
		} {
			g.Write(c.file, c.text)
			result, code := g.check()
			if code != 1 || len(result.Faults) == 0 {
				t.Errorf("%s: have exit code %d and %+v", name, code, result)
				g.Remove(c.file)
				continue
			}
			fault := result.Faults[0]
			isPlaced := c.line == 0 || fault.File == c.file && fault.Line == c.line || c.kind == status.FaultRoute && fault.File == configPath
			if c.kind != "" && fault.Kind != c.kind || !isPlaced || fault.Remedy == "" {
				t.Errorf("%s: have %#v", name, fault)
			}
			for _, command := range []string{"check", "reload --dry-run", "reload"} {
				r := g.Try("sh", "-c", "pluto-supervisor "+command)
				wantFailure(t, r, c.words)
				wantNoText(t, r.Output, "/run/pluto", "/tmp/", "never closed")
			}
			g.Remove(c.file)
		}
		if diff := cmp.Diff(listed, g.listing()); diff != "" || !slices.Equal(before.Policies, g.Kernel().Policies) {
			t.Errorf("an edit that was refused has had an effect:\n%s\n%v", diff, g.Kernel())
		}
		g.reload(edit{})
		g.wantNoRestart()
	})
}

func TestCheckTakesAFileInAnothersPlaceAndTouchesNothing(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.setup("logfile=/var/log/pluto.log")
		g.Write("/etc/updown", "#!/bin/bash\ntouch /run/ran\n")
		g.Write("/etc/ipsec.d/base.conf", p.apart("base", 0, "auto="))
		shared := fmt.Sprint("rightsubnet=", p.b.Subnet(0))
		g.Write(configPath, p.apart("c", 0, "auto=ondemand", "leftupdown=/etc/updown")+p.apart("d", 1, "auto=ondemand", "leftupdown=/etc/updown", shared))
		g.Write("/run/new", "conn c\n\talso=base\n\tauto=add\n")
		g.Write("/run/bad-key", "@a @b : PSK unquoted\n")
		files := func() string {
			return g.Shell("find /etc /var/lib/ipsec /var/log /run /tmp -newer /run/bad-key ! -type d")
		}

		for args, want := range map[string]struct{ code, connections int }{
			"":                                       {0, 2},
			configPath:                               {0, 2},
			"/run/new --as " + configPath:            {0, 1},
			"/run/new --as /etc/ipsec.d/more.conf":   {1, 2},
			"/run/bad-key --as " + secretsPath:       {1, 2},
			secretsPath + " --as /etc/ipsec.secrets": {0, 2},
			"-- --config /etc/ipsec.d/base.conf":     {0, 0},
		} {
			if result, code := g.check(args); code != want.code || result.Connections != want.connections || len(result.Unchecked) > 0 {
				t.Errorf("check %s exits with %d: %+v", args, code, result)
			}
		}
		wantFailure(t, g.Try("pluto-supervisor", "check", "/run/new"), "base")
		wantFailure(t, g.Try("pluto-supervisor", "check", "/run/new", "--as", "/etc/ipsec.d/c.bak"), "pluto would not read /etc/ipsec.d/c.bak")
		wantFailure(t, g.Try("pluto-supervisor", "check", "/run/none"), "no such file")
		wantText(t, g.Run("setpriv", "--bounding-set", "-sys_admin", "pluto-supervisor", "check"), "Not checked: ", "certificates", "no fault")

		wantEmpty(t, g.Kernel())
		if changed := files(); changed != "" || len(g.Pids("pluto")) > 0 {
			t.Errorf("the checks have left these files, and the plutos %v:\n%s", g.Pids("pluto"), changed)
		}
	})
}

// One partner's missing certificate must not keep every other edit out.
func TestAFaultThatIsInForceAlreadyStopsNoOtherEdit(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		broken := p.apart("broken", 0, "esp=nonsense")
		g.Write(configPath, broken)
		g.supervise()

		g.Write(configPath, p.apart("one", 1)+broken)
		if result, code := g.tryReload(); code != 1 || !result.Applied || !slices.Equal(result.Added, []string{"one"}) || len(result.Refused) != 1 {
			t.Errorf("have exit code %d and %+v", code, result)
		}
		g.Write(configPath, p.apart("one", 1)+p.apart("two", 2)+broken)
		g.Run("pluto-supervisor", "restart")
		g.wantConnections(2)
		g.awaitNoProblem()
	})
}

func TestEditsThatARunningPlutoIsSlowToTake(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		pool := func(last int) string {
			return p.apart("pool", 0, "right=%any", "rightid=", "rightsubnet=", fmt.Sprint("rightaddresspool=10.9.0.1-10.9.0.", last), "narrowing=yes")
		}
		const groupFile = "/etc/ipsec.d/policies/block"
		group := section("block", "type=drop", "authby=never", fmt.Sprint("left=", g.Addr), "right=%group", "auto=ondemand")
		g.Write(groupFile, "10.7.0.0/24\n")
		g.Write(configPath, pool(20)+group)
		g.supervise()

		for _, last := range []int{40, 10} {
			g.Write(configPath, pool(last)+group)
			g.reload(edit{Changed: []string{"pool"}})
			wantText(t, g.whack("--addresspoolstatus")+g.whack("--status"), fmt.Sprint("10.9.0.1-10.9.0.", last))
		}
		g.Write(groupFile, "# only a comment is new\n10.7.0.0/24\n")
		g.reload(edit{})
		g.wantNoRestart()

		g.Write(groupFile, "10.6.0.0/24\n10.7.0.0/24\n")
		wantText(t, g.Run("pluto-supervisor", "reload", "--dry-run"), "networks: 10.7.0.0/24 -> 10.6.0.0/24, 10.7.0.0/24")
		g.reload(edit{Changed: []string{"block"}})
		if have := g.Kernel().Matching("dst 10.6.0.0/24").Matching("dir out").Policies; len(have) < 2 {
			t.Errorf("want a shunt and its guard, have %q", have)
		}
		g.reload(edit{})
	})
}
