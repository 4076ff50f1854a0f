//go:build deploy

package test

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// A release is an earlier supervisor, and the version of the ledger that it writes. All write version 1 of the snapshot.
type release struct {
	commit string
	ledger int
}

var releases = []release{{"a667916c4830f8463d60a3358fe725379e44fb9e", 1}, {"893e457936372ba1ad6a07541d54f30a969f2c83", 2}}

func (r release) program() string { return lab.Files + "/" + r.commit + "/pluto-supervisor" }

func init() {
	for _, r := range releases {
		artifacts = append(artifacts, artifact{neededBy: []string{"TestDeployUpgradeFromAnEarlierSupervisor"}, build: r.build})
	}
}

func (r release) build(checkout, files string) error {
	if said, err := exec.Command("git", "-C", checkout, "cat-file", "-e", r.commit+"^{commit}").CombinedOutput(); err != nil {
		return fmt.Errorf("the upgrade scenario builds the commit %s, which %s lacks: use a clone with the whole history, "+
			"or run git fetch --unshallow (%w: %s)", r.commit, checkout, err, strings.TrimSpace(string(said)))
	}
	const script = `source=$(mktemp -d); trap 'rm -rf "$source"' EXIT
		git -C "$1" archive "$2" | tar -x -C "$source"
		CGO_ENABLED=0 go build -C "$source" -trimpath -buildvcs=false -ldflags "-s -w -X main.version=$2" -o "$3/$2/" ./cmd/pluto-supervisor`
	cmd := exec.Command("bash", "-o", "pipefail", "-ec", script, "bash", checkout, r.commit, files)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("building the commit %s: %w", r.commit, err)
	}
	return nil
}

// An inheritance is a gateway that the earlier supervisor runs, with some of everything that it can leave to the next.
type inheritance struct {
	pair
	from  release
	flows []*lab.Flow
	// before and loaded are the kernel's state and pluto's connections while all was well.
	before lab.Kernel
	loaded map[string]string
	// lift lets the bridged cables be negotiated again.
	lift func()
}

var (
	bridgedCables = []cable{{subnet: 0}, {subnet: 1}}
	routedCable   = cable{subnet: 2}
)

// declareCables is what a controller does whenever it finds a pluto without them.
func (p pair) declareCables() {
	p.t.Helper()
	for _, c := range bridgedCables {
		c.declare(p.a, p.b)
	}
	routedCable.add(p.a, p.b)
	p.a.whack("--route", "--name", routedCable.name())
}

// underIt ends with two cables on their bridges, one only routed, and the config's tunnel in pluto's hands.
func (r release) underIt(t *testing.T, v lab.System, start func(h *lab.Host, argv ...string) *lab.Process) inheritance {
	t.Helper()
	p := newPair(t, v)
	// The config's tunnel has its IKE on IPv6, so that it comes back from the crash and the cables don't.
	p.configure("start", p.subnets(3, hosts6(p)...)...).b.stock()
	for _, c := range []cable{bridgedCables[0], bridgedCables[1], routedCable} {
		c.add(p.b, p.a)
	}
	p.a.daemon = start(p.a.Host, r.program(), "run")
	p.a.await("converged")
	p.declareCables()
	p.a.whack("--debug", "cpu-usage")
	in := inheritance{pair: p, from: r, flows: []*lab.Flow{p.flow(0), p.flow(1), p.flow(3)}}
	in.before, in.loaded = p.a.settled(), p.a.loaded()
	// The four connections have their outbound guards, and are to get the others.
	in.before.Policies = append(in.before.Policies, slices.Repeat([]string{"a guard"}, 4*(guardsEach-1))...)

	in.lift = p.b.dropIKE("meta nfproto ipv4")
	p.a.crash()
	p.a.awaitState("c", status.Up)
	if version := in.awaitBridges().Version; version != r.commit {
		t.Fatalf("before the upgrade, %s is running", version)
	}
	return in
}

func (in inheritance) awaitBridges() status.Status {
	in.t.Helper()
	return in.a.awaitStatus("both cables bridged, and nothing else", func(s status.Status) bool {
		return s.BridgedSAs == 2*len(bridgedCables) && connection(s, "c").State == status.Up &&
			connection(s, bridgedCables[0].name()).State == status.Bridged && connection(s, bridgedCables[1].name()).State == status.Bridged
	})
}

// takenOver checks that the current supervisor keeps the earlier one's bridges while they are needed, and then retires them.
func (in inheritance) takenOver() {
	in.t.Helper()
	in.awaitBridges()
	survived(in.t, in.flows...)

	in.lift()
	in.a.handedOver(in.before)
	survived(in.t, in.flows...)
	if diff := cmp.Diff(in.loaded, in.a.loaded()); diff != "" {
		in.t.Errorf("pluto came back different:\n%s", diff)
	}
	if status := in.a.status(); status.Version == in.from.commit || len(status.Problems)+len(status.Unclaimed) > 0 {
		in.t.Errorf("have %+v", status)
	}

	// Traffic still springs the trap. The peer has none, so it must not send.
	in.a.awaitState(routedCable.name(), status.Routed)
	onDemand := in.Flow(in.a.Client(routedCable.subnet), in.b.Client(routedCable.subnet), rate)
	onDemand.OutOnly()
	onDemand.Measure()
	sealed(in.t, append(in.flows, onDemand)...)

	// Nothing that the earlier one made is taken for a stranger's.
	in.a.whack("--shutdown")
	wantEmpty(in.t, in.a.Kernel())
}

func TestDeployUpgradeFromAnEarlierSupervisor(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		for _, r := range releases {
			t.Run(r.commit[:7]+", run directory kept", func(t *testing.T) {
				in := r.underIt(t, v, (*lab.Host).Start)
				in.a.daemon.Stop(syscall.SIGTERM)
				wantText(t, in.a.Read("/run/pluto/state/ledger"), fmt.Sprintf("pluto-supervisor ledger %d ", r.ledger))
				wantText(t, in.a.Read("/run/pluto/state/snapshot"), `{"version":1,`, `"tag":`)

				in.a.supervise()
				wantText(t, in.a.whack("--status"), "cpu-usage")
				in.takenOver()
			})
			t.Run(r.commit[:7]+", only the kernel left", func(t *testing.T) {
				in := r.underIt(t, v, (*lab.Host).StartContainer)
				in.a.killContainer()

				in.a.superviseInContainer()
				wantNoText(t, in.a.whack("--status"), "submariner", "cpu-usage")
				in.declareCables()
				in.takenOver()
			})
		}
	})
}
