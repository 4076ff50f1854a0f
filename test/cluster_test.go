//go:build deploy

package test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// This file drives a Kubernetes cluster of one node.

func init() {
	artifacts = append(artifacts, artifact{neededBy: []string{"TestKubernetes"}, build: buildNode})
}

// buildNode gives the node the image of the working tree.
func buildNode(checkout, _ string) error {
	build := func(args ...string) error {
		cmd := exec.Command("make", append([]string{"-s", "-C", checkout, "BIN=bin", "VERSION=$(RELEASE)", "COMMIT=none"}, args...)...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		return cmd.Run()
	}
	if err := build("build"); err != nil {
		return err
	}
	var inputs []byte
	for _, file := range []string{"bin/pluto-supervisor", "Makefile", "packaging/tools/image/main.go"} {
		content, err := os.ReadFile(filepath.Join(checkout, file))
		if err != nil {
			return err
		}
		inputs = append(inputs, content...)
	}
	return lab.PackKubernetes(inputs, func(archive string) error { return build("image", "IMAGE="+archive) })
}

// A story is a test whose steps share their hosts, since a cluster takes minutes to start. What fails ends only the step that is under way.
type story struct {
	testing.TB
	whole *testing.T
}

// Cleanup is put off until the end of the story.
func (s *story) Cleanup(f func()) { s.whole.Cleanup(f) }

// A cluster has the gateway of a pair as its node.
type cluster struct {
	*gateway
	story  *story
	client *http.Client
	// flows must survive the steps that are hitless.
	flows []*lab.Flow
}

func startCluster(s *story, node *gateway) *cluster {
	s.Helper()
	began := time.Now()
	node.BootNode()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(node.Read("/etc/kubernetes/cert.pem")))
	c := &cluster{gateway: node, story: s, client: &http.Client{Timeout: time.Minute, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
			err = node.Do(func() (err error) {
				conn, err = net.Dial(network, address)
				return err
			})
			return conn, err
		},
	}}}
	s.Cleanup(c.client.CloseIdleConnections)
	c.awaitAPI("/readyz")
	c.Run("systemctl", "start", "kubelet", "kube-controller-manager", "kube-scheduler")
	c.awaitAPI("/api/v1/nodes/node")
	s.Logf("the cluster took %v to start", time.Since(began).Round(time.Second))
	return c
}

// get asks the API server directly, since kubectl takes seconds to start under emulation.
func (c *cluster) get(path string) ([]byte, error) {
	request, err := http.NewRequest(http.MethodGet, "https://127.0.0.1:6443"+path, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(c.Read("/etc/kubernetes/token")))
	response, err := c.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", path, response.Status, body)
	}
	return body, err
}

func (c *cluster) awaitAPI(path string) {
	c.t.Helper()
	lab.Eventually(c.t, func() error {
		_, err := c.get(path)
		return err
	})
}

// step runs a part of the story.
func (c *cluster) step(name string, f func()) {
	c.story.whole.Run(name, func(t *testing.T) {
		c.story.TB = t
		defer func() { c.story.TB = c.story.whole }()
		defer func() {
			if t.Failed() {
				c.describe()
			}
		}()
		f()
	})
}

// hitless is a step that the flows must survive.
func (c *cluster) hitless(name string, f func()) {
	c.step(name, func() {
		for _, flow := range c.flows {
			flow.Begin()
		}
		f()
		survived(c.t, c.flows...)
	})
}

func (c *cluster) describe() {
	status, _ := c.tryStatus()
	c.t.Logf("status: %+v\nkernel:\n%v", status, c.Kernel())
	c.t.Log(c.Try("sh", "-c", `kubectl get pods; kubectl get events --sort-by .lastTimestamp | tail -n 15
		tail -n 40 /var/log/pods/*/*/*.log; journalctl --no-pager -n 15 -u kubelet -u containerd`).Output)
}

type pod struct {
	Metadata struct{ Name, UID, DeletionTimestamp string }
	Status   struct{ Conditions []condition }
}

type condition struct{ Type, Status string }

func (p pod) ready() bool {
	return p.Metadata.DeletionTimestamp == "" && slices.Contains(p.Status.Conditions, condition{"Ready", "True"})
}

// awaitPods waits until there are just n pods, all ready, and none of them among the gone.
func (c *cluster) awaitPods(n int, gone ...pod) (pods []pod) {
	c.t.Helper()
	lab.Eventually(c.t, func() error {
		var list struct{ Items []pod }
		text, err := c.get("/api/v1/namespaces/default/pods")
		if err == nil {
			err = json.Unmarshal(text, &list)
		}
		pods = list.Items
		unfit := func(p pod) bool {
			return !p.ready() || slices.ContainsFunc(gone, func(old pod) bool { return old.Metadata.UID == p.Metadata.UID })
		}
		if err == nil && (len(pods) != n || slices.ContainsFunc(pods, unfit)) {
			err = fmt.Errorf("want %d ready pods, and none of the old; have %+v", n, pods)
		}
		return err
	})
	return pods
}

// podLogs is what the containers of the present pods have printed.
func (c *cluster) podLogs() (text string) {
	files, _ := filepath.Glob(c.Path("/var/log/pods/*/*/*.log")) // the pattern is well formed
	for _, file := range files {
		content, _ := os.ReadFile(file) // it may just have gone with its pod
		text += string(content)
	}
	return text
}

// putSecret makes or replaces a Secret.
func (c *cluster) putSecret(name, kind string, files map[string]string) {
	c.t.Helper()
	data, err := json.Marshal(files)
	lab.Must(c.t, err)
	c.Write("/run/secret.yaml", fmt.Sprintf("apiVersion: v1\nkind: Secret\nmetadata: {name: %s}\ntype: %s\nstringData: %s\n", name, kind, data))
	c.Run("kubectl", "apply", "--validate=false", "-f", "/run/secret.yaml")
}

// awaitReread makes a change, and waits until the supervisor has had pluto read its secrets again.
func (c *cluster) awaitReread(change func()) {
	c.t.Helper()
	const said = "the secrets have changed"
	before := strings.Count(c.podLogs(), said)
	change()
	lab.Eventually(c.t, func() error {
		if strings.Count(c.podLogs(), said) == before {
			return fmt.Errorf("no new %q in the pods' logs", said)
		}
		return nil
	})
}

// killSupervisor ends the container's first process, as the kernel does for lack of memory.
func (c *cluster) killSupervisor() {
	c.t.Helper()
	stat, err := proc.ReadStat(c.pluto())
	lab.Must(c.t, err)
	lab.Must(c.t, syscall.Kill(stat.Parent, syscall.SIGKILL))
}

func (c *cluster) awaitNoPluto() {
	c.t.Helper()
	lab.Eventually(c.t, func() error {
		if pids := c.Pids("pluto"); len(pids) > 0 {
			return fmt.Errorf("pluto %v still runs", pids)
		}
		return nil
	})
}

// renews checks that a fault ends with all SAs replaced, and no bridge left.
func (c *cluster) renews(fault func()) {
	c.t.Helper()
	c.awaitStatus("rest", atRest)
	before := c.Kernel()
	fault()
	c.awaitKernel("as many SAs and policies as before, and only new SAs", func(k lab.Kernel) bool {
		isOld := func(spi string) bool { return slices.Contains(before.SPIs(), spi) }
		return len(k.SAs) == len(before.SAs) && len(k.Policies) == len(before.Policies) && !slices.ContainsFunc(k.SPIs(), isOld)
	})
	c.awaitStatus("rest", atRest)
}

func atRest(s status.Status) bool { return s.Converged.OK && s.BridgedSAs == 0 }

func (c *cluster) wantOnlyNATT() {
	c.t.Helper()
	if k := c.Kernel(); len(k.SAs) == 0 || len(k.Matching("espinudp").SAs) != len(k.SAs) {
		c.t.Errorf("want only SAs in UDP, have\n%v", k)
	}
}

// wantNothingLeft is stricter than the usual meter: it also sees the policies for neighbour discovery.
func (c *cluster) wantNothingLeft() {
	c.t.Helper()
	c.awaitPods(0)
	if left := c.Shell("ip xfrm state; ip xfrm policy"); left != "" {
		c.t.Errorf("the pods have gone, and the kernel still has\n%s", left)
	}
}
