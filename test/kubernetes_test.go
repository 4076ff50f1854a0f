//go:build deploy

package test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"
	"time"

	"pluto-supervisor/internal/nss/nsstest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

const (
	forcedNATT   = "encapsulation=yes"
	cleanupAfter = 30 * time.Second
)

// TestKubernetes has a node, and two stock peers: one for a pre-shared key, and one for certificates.
func TestKubernetes(t *testing.T) {
	s := &story{t, t}
	n := lab.NewNet(s)
	node := newGateway(s, n.Host("a", lab.LoadKubernetes(s)))
	byKey := pair{n, s, node, newGateway(s, n.Host("b", lab.V5))}
	byCert := pair{n, s, node, newGateway(s, n.Host("c", lab.Debian5))}
	node.Favour(true)
	c := startCluster(s, node)
	chartStory(c, byKey, byCert)
	sidecarStory(c, byKey)
}

// rotateKey gives both ends a new pre-shared key, and returns when both have read it.
func (c *cluster) rotateKey(peer *gateway, key string) {
	c.t.Helper()
	line := fmt.Sprintf("%%any %%any : PSK %q\n", key)
	c.awaitReread(func() { c.putSecret("ipsec", "Opaque", map[string]string{"lab.secrets": line}) })
	peer.Write(secretsPath, line)
	peer.whack("--rereadsecrets")
}

// chartValues are those that the story changes.
type chartValues struct {
	Setup       string `json:"setup"`
	Connections string `json:"connections"`
	Image       struct {
		Tag string `json:"tag"`
	} `json:"image"`
}

func (c *cluster) helmUpgrade(values chartValues) {
	c.t.Helper()
	text, err := json.Marshal(values)
	lab.Must(c.t, err)
	c.Write("/run/values.json", string(text))
	c.Run("helm", "upgrade", "--install", "vpn", lab.Files+"/packaging/helm/pluto-supervisor", "--values", "/run/values.json",
		"--set", "nodeSelector.ipsec=gateway,existingSecret=ipsec,certificate.existingSecret=tls,metrics.enabled=true",
		"--set", "image.pullPolicy=Never,resources.requests.cpu=1500m,rollout.minReadySeconds=5",
		"--set", fmt.Sprint("hold.cleanupAfterSeconds=", cleanupAfter.Seconds()))
}

func (c *cluster) inGateway(argv ...string) string {
	c.t.Helper()
	return c.Run(append([]string{"kubectl", "exec", "daemonset/vpn-gateway", "--"}, argv...)...)
}

func chartStory(c *cluster, byKey, byCert pair) {
	t := c.t
	oldCA := nsstest.Issue(t, nsstest.Request{Name: "old-ca", CA: true})
	newCA := nsstest.Issue(t, nsstest.Request{Name: "new-ca", CA: true})
	first := nsstest.Issue(t, nsstest.Request{Name: "a", Issuer: oldCA})
	second := nsstest.Issue(t, nsstest.Request{Name: "a", Issuer: newCA})
	putCertificate := func(cert, key string) {
		c.putSecret("tls", "kubernetes.io/tls", map[string]string{"tls.crt": cert, "tls.key": key, "ca.crt": oldCA.Cert + newCA.Cert})
	}
	psk := func(more ...string) string {
		return byKey.section("psk", byKey.subnets(1, append(more, forcedNATT)...)...)
	}
	// With identities of their own, these two have to authenticate when they come up.
	spare := byKey.section("spare", byKey.subnets(2, forcedNATT, "leftid=@a-spare", "rightid=@b-spare")...)
	added := func(auto string) string {
		// Under emulation its updown script would be slow, and pluto reads no answer for the changed connection while it runs.
		return byKey.section("added", byKey.subnets(3, forcedNATT, "leftid=@a-added", "rightid=@b-added", "leftupdown=%disabled", auto)...)
	}
	cert := func(side, auto string) string {
		return byCert.section("cert", byCert.subnets(0, append(certified(side), forcedNATT, "rightid=@c", auto)...)...)
	}
	// A passthrough has no guard, so only the run directory says that it is the gateway's.
	pass := byKey.section("pass", byKey.subnets(4, "type=passthrough", "authby=never", "leftid=", "rightid=", "auto=route")...)
	rest := spare + pass + cert("left", "auto=start")
	values := chartValues{Setup: "ddos-ike-threshold=12345", Connections: psk("auto=start") + rest}

	byKey.b.Write(configPath, psk()+spare+added("auto=add"))
	byKey.b.stock()
	byCert.b.importByHand(nsstest.Issue(t, nsstest.Request{Name: "c", Issuer: oldCA}), oldCA, newCA)
	byCert.b.Write(configPath, cert("right", "auto=add"))
	byCert.b.stock()
	c.rundir = "/run/pluto-supervisor"

	c.step("chart: install", func() {
		c.putSecret("ipsec", "Opaque", map[string]string{"lab.secrets": sharedKey})
		putCertificate(first.Cert, first.Key)
		c.Run("kubectl", "label", "node", "node", "ipsec=gateway")
		c.helmUpgrade(values)
		c.awaitPods(2)
		status := c.awaitStatus("rest", atRest)
		c.flows = []*lab.Flow{byKey.flow(1), byCert.flow(0)}
		if status.Preserve != "veto" || len(status.Problems) > 0 {
			t.Errorf("have %+v", status)
		}
		c.awaitStored(`"psk"`, `"pass"`)
		c.wantOnlyNATT()
		byCert.b.awaitAuthentication("old-ca")
		wantText(t, c.Kernel().String(), byKey.b.Subnet(4).String())
		wantText(t, c.inGateway("ipsec", "status"), "threshold=12345")
		_, metrics := c.request(fmt.Sprint(c.Addr, ":9642"), http.MethodGet, "/metrics")
		wantText(t, metrics, "pluto_supervisor_ready 1")
	})
	if c.flows == nil {
		return
	}
	c.hitless("chart: killed pluto", func() { c.renews(c.crash) })
	c.hitless("chart: killed container", func() { c.renews(c.killSupervisor) })
	c.hitless("chart: rollout", func() {
		old := c.awaitPods(2)
		values.Image.Tag = "next"
		c.renews(func() { c.helmUpgrade(values) })
		c.awaitPods(2, old...)
	})
	c.hitless("chart: failed rollout, and rollback", func() {
		c.renews(func() {
			broken := values
			broken.Image.Tag = "missing"
			c.helmUpgrade(broken)
			c.awaitNoPluto()
			// The old hold must not take a gateway that stays away for one that has left.
			kept := c.Kernel().SPIs()
			lab.Throughout(t, cleanupAfter+5*time.Second, func() error {
				if now := c.Kernel().SPIs(); len(now) == 0 || !slices.Equal(now, kept) {
					return fmt.Errorf("the SAs were %v, and are %v", kept, now)
				}
				return nil
			})
			c.Run("helm", "rollback", "vpn")
		})
		c.awaitPods(2)
	})
	// On the node, this begins just as an uninstall does.
	c.hitless("chart: both pods deleted", func() {
		old := c.awaitPods(2)
		c.renews(func() { c.Run("kubectl", "delete", "pods", "--all", "--wait=false") })
		c.awaitPods(2, old...)
	})
	c.hitless("chart: changed connections", func() {
		pid, untouched, changed := c.pluto(), c.Kernel().Matching(byCert.b.Addr.String()).SPIs(), c.Kernel().Matching(byKey.b.Addr.String()).SPIs()
		values.Connections = psk("auto=start", "esp=aes_gcm128") + added("auto=start") + rest
		c.helmUpgrade(values)
		c.awaitState("added", status.Up)
		c.awaitKernel("new SAs for the changed connection", func(k lab.Kernel) bool {
			return !slices.ContainsFunc(k.SPIs(), func(spi string) bool { return slices.Contains(changed, spi) })
		})
		c.awaitStatus("rest", atRest)
		c.wantSamePluto(pid)
		if now := c.Kernel().Matching(byCert.b.Addr.String()).SPIs(); len(now) == 0 || !slices.Equal(now, untouched) {
			t.Errorf("the unchanged tunnel had the SAs %v, and has %v", untouched, now)
		}
	})
	c.hitless("chart: changed setup", func() {
		values.Setup = "ddos-ike-threshold=23456"
		c.renews(func() { c.helmUpgrade(values) })
		wantText(t, c.inGateway("ipsec", "status"), "threshold=23456")
	})
	c.hitless("chart: rotated PSK", func() {
		pid := c.pluto()
		c.rotateKey(byKey.b, "a second key for the lab, and long enough for any PRF")
		c.inGateway("ipsec", "up", "spare")
		c.awaitState("spare", status.Up)
		c.wantSamePluto(pid)
	})
	c.hitless("chart: certificate with the wrong key", func() {
		pid := c.pluto()
		putCertificate(second.Cert, first.Key)
		c.awaitStatus("that problem", func(s status.Status) bool { return hasProblem(s, status.ProblemCertificate) })
		c.wantSamePluto(pid)
	})
	c.hitless("chart: rotated certificate", func() {
		c.renews(func() { putCertificate(second.Cert, second.Key) })
		byCert.b.awaitAuthentication("new-ca")
		c.awaitStatus("no problem", func(s status.Status) bool { return len(s.Problems) == 0 })
	})
	c.step("chart: retired node", func() {
		c.Run("kubectl", "label", "node", "node", "ipsec-")
		c.wantNothingLeft()
	})
	c.step("chart: node back in service", func() {
		c.Run("kubectl", "label", "--overwrite", "node", "node", "ipsec=gateway")
		c.awaitPods(2)
		c.awaitStatus("rest", atRest)
		for _, flow := range c.flows {
			flow.Begin()
		}
	})
	c.step("chart: uninstall", func() {
		c.Run("helm", "uninstall", "vpn", "--cascade", "foreground", "--wait")
		wantEmpty(t, c.Kernel())
		c.wantNothingLeft()
		if c.Exists(c.rundir+"/supervisor.nss") || c.Exists(c.rundir+"/state/ledger") || c.Exists(storedGuards) {
			t.Error("the node still has the key, the ledger or the stored guards")
		}
	})
	for _, flow := range c.flows {
		flow.Pause(true)
	}
}

func sidecarStory(c *cluster, p pair) {
	const manifests = lab.Files + "/packaging/kubernetes/"
	t, tunnel := c.t, cable{subnet: 5, natt: true}
	whack := func(args ...string) {
		c.Run(append([]string{"kubectl", "exec", "controller", "--container", "controller", "--", whackPath}, args...)...)
	}
	// start runs the pod, and does what its controller would.
	start := func() {
		c.Run("kubectl", "apply", "--validate=false", "-f", manifests+"hold.yaml", "-f", manifests+"sidecar.yaml")
		pods := c.awaitPods(2)
		uid := pods[slices.IndexFunc(pods, func(p pod) bool { return p.Metadata.Name == "controller" })].Metadata.UID
		// The volume's own path is too long for a socket's address.
		c.Remove(c.rundir)
		lab.Must(t, os.Symlink(c.Path("/var/lib/kubelet/pods/"+uid+"/volumes/kubernetes.io~empty-dir/run"), c.Path(c.rundir)))
		// In one exec, or on a busy node the supervisor would stop waiting for the controller, and both would initiate.
		script := fmt.Sprintf(`%s "$@" && %[1]s --initiate --name %s`, whackPath, tunnel.name())
		c.Run(append([]string{"kubectl", "exec", "controller", "--container", "controller", "--", "sh", "-c", script, "sh"}, tunnel.args(p.a, p.b)...)...)
	}
	c.rundir, c.flows = "/run/sidecar", nil

	c.step("sidecar: start", func() {
		// The peer has not been told of the chart's end.
		p.b.whack("--shutdown")
		p.b.daemon.Wait()
		p.b.Remove(configPath)
		p.b.stock()
		tunnel.add(p.b, p.a)
		c.putSecret("ipsec", "Opaque", map[string]string{"lab.secrets": p.b.Read(secretsPath)})
		start()
		c.flows = []*lab.Flow{p.flow(tunnel.subnet)}
		c.wantOnlyNATT()
	})
	if c.flows == nil {
		return
	}
	c.hitless("sidecar: killed pluto", func() { c.renews(c.crash) })
	c.hitless("sidecar: killed container", func() { c.renews(c.killSupervisor) })
	c.hitless("sidecar: replaced pod", func() {
		c.renews(func() {
			// The stand-in for the controller ignores SIGTERM.
			c.Run("kubectl", "delete", "pod", "controller", "--grace-period", "5")
			start()
		})
	})
	c.hitless("sidecar: rotated PSK, and a new connection", func() {
		pid, another := c.pluto(), cable{subnet: 6, natt: true}
		c.rotateKey(p.b, "a third key for the lab, and long enough for any PRF")
		// Other identities keep it off the first IKE SA, so it has to authenticate.
		named := func(args []string) []string {
			for i, arg := range args {
				if arg == "--id" {
					args[i+1] = "@other-" + args[i+1]
				}
			}
			return args
		}
		p.b.whack(named(another.args(p.b, p.a))...)
		whack(named(another.args(p.a, p.b))...)
		whack("--initiate", "--name", another.name())
		c.awaitState(another.name(), status.Up)
		c.wantSamePluto(pid)
	})
	c.step("sidecar: removal", func() {
		c.Run("kubectl", "delete", "pod", "controller", "--grace-period", "5")
		c.Run("kubectl", "delete", "-f", manifests+"hold.yaml", "--cascade=foreground")
		c.wantNothingLeft()
	})
}
