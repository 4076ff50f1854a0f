package test

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// capabilitiesOf lists what a shipped manifest gives pluto's container. That is the last which adds any.
func capabilitiesOf(t *testing.T, manifest string) []string {
	t.Helper()
	text, err := os.ReadFile(lab.Files + "/packaging/kubernetes/" + manifest)
	lab.Must(t, err)
	lists := regexp.MustCompile(`add: \[(.*)\]`).FindAllSubmatch(text, -1)
	return strings.Split(string(lists[len(lists)-1][1]), ", ")
}

// confined runs a command with those capabilities alone, and with no runtime's seccomp profile that could hide a lack.
func confined(capabilities []string, argv ...string) []string {
	set := strings.ToLower("-all,+" + strings.Join(capabilities, ",+"))
	return append([]string{"setpriv", "--no-new-privs", "--bounding-set", set}, argv...)
}

func TestTheManifestsCapabilitiesAreEnough(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		granted := capabilitiesOf(t, "gateway.yaml")
		if sidecars := capabilitiesOf(t, "sidecar.yaml"); !slices.Equal(granted, sidecars) {
			t.Fatalf("the gateway has %v, and the sidecar %v", granted, sidecars)
		}
		p := newPair(t, v)
		p.a.useStockUpdown()
		p.configure("start", p.subnets(0, "encapsulation=yes")...).b.stock()
		wantText(t, p.a.Run(confined(granted, "pluto-supervisor", "doctor")...), "pluto will have all that it needs")
		p.a.daemon = p.a.StartContainer(confined(granted, "pluto-supervisor", "run")...)
		p.survivesCrash(p.flow(0))
		if status := p.a.status(); status.Restarts != 1 || len(status.Problems) > 0 {
			t.Errorf("have %v, and %v", status.Recoveries, status.Problems)
		}
	})
}

func TestAMissingCapabilityAndItsCrashLoopAreNamed(t *testing.T) {
	longOnly(t)
	t.Parallel()
	const fatal = "audit log failed: Operation not permitted"
	// Pluto meets the same error in each teardown that it begins over the last, until its stack is used up. A small one saves time.
	smallStack := []string{"prlimit", "--stack=524288"}
	tooFew := []string{"NET_ADMIN", "NET_BIND_SERVICE"}
	p := newPair(t, lab.V5)
	p.configure("start", p.subnets(0)...).b.stock()
	wantFailure(t, p.a.Try(confined(tooFew, append(smallStack, plutoPath, "--config", "/etc/ipsec.conf", "--nofork", "--stderrlog")...)...), fatal)
	wantFailure(t, p.a.Try(confined(tooFew, "pluto-supervisor", "doctor")...), "missing AUDIT_WRITE")
	wantFailure(t, p.a.Try(confined(tooFew[:1], "pluto-supervisor", "doctor")...), "missing NET_BIND_SERVICE")

	p.a.daemon = p.a.Start(confined(tooFew, append(smallStack, "pluto-supervisor", "run")...)...)
	shown := p.a.awaitStatus("a crash loop", func(s status.Status) bool { return hasProblem(s, status.ProblemCrashLoop) })
	wantText(t, fmt.Sprint(shown.Problems), "missing AUDIT_WRITE", fatal)

	// The other remedy. The loop's problem ends once a pluto has lasted.
	p.a.setup("audit-log=no")
	p.a.Run("pluto-supervisor", "reload")
	lab.Within(t, 5*time.Minute, func() error {
		if hasProblem(p.a.status(), status.ProblemCrashLoop) {
			return errors.New("the crash loop is still a problem")
		}
		return nil
	})
	p.a.Run("pluto-supervisor", "restart")
	p.flow(0)
	if problems := p.a.status().Problems; len(problems) > 0 {
		t.Errorf("have %v", problems)
	}
}
