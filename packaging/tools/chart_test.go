//go:build deploy

package tools

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"
)

// These tests need Helm, which make test-deploy puts on PATH.

const someNodes = "nodeSelector: {ipsec: gateway}\n"

func helm(values string, args ...string) (string, error) {
	var said bytes.Buffer
	cmd := exec.Command("helm", args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(values), &said
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("helm %s: %w: %s%s", args[0], err, out, &said)
	}
	return string(out), nil
}

func template(from, values string) (string, error) {
	return helm(values, "template", "vpn", from, "--namespace", "edge", "--values", "-")
}

// A custom is an object of the Prometheus Operator.
type custom struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        metav1.ObjectMeta `json:"metadata"`
	Spec            json.RawMessage   `json:"spec"`
}

// A release is all that the chart renders.
type release struct {
	gateway, hold     appsv1.DaemonSet
	secret            corev1.Secret
	dashboard         corev1.ConfigMap
	podMonitor, rules custom
}

func render(t *testing.T, values string) release {
	t.Helper()
	return renderFrom(t, chart, values)
}

func renderFrom(t *testing.T, from, values string) (r release) {
	t.Helper()
	out, err := template(from, someNodes+values)
	must(t, err)
	for _, document := range strings.Split("\n"+out, "\n---\n# Source: pluto-supervisor/templates/")[1:] {
		switch file, body, _ := strings.Cut(document, "\n"); file {
		case "gateway.yaml":
			err = yaml.UnmarshalStrict([]byte(body), &r.gateway)
		case "hold.yaml":
			err = yaml.UnmarshalStrict([]byte(body), &r.hold)
		case "secret.yaml":
			err = yaml.UnmarshalStrict([]byte(body), &r.secret)
		case "podmonitor.yaml":
			err = yaml.UnmarshalStrict([]byte(body), &r.podMonitor)
		case "dashboard.yaml":
			err = yaml.UnmarshalStrict([]byte(body), &r.dashboard)
		case "rules.yaml":
			err = yaml.UnmarshalStrict([]byte(body), &r.rules)
		default:
			err = fmt.Errorf("no test knows %s", file)
		}
		must(t, err)
	}
	return r
}

func (r release) pluto() corev1.Container { return r.gateway.Spec.Template.Spec.Containers[0] }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T any](t *testing.T, what string, want, have T) {
	t.Helper()
	wanted, err := yaml.Marshal(want)
	must(t, err)
	had, err := yaml.Marshal(have)
	must(t, err)
	if !bytes.Equal(wanted, had) {
		t.Errorf("%s: want\n%s\nhave\n%s", what, wanted, had)
	}
}

func TestPlainManifestsAreInStepWithTheChart(t *testing.T) {
	r := render(t, "")

	// They choose no nodes, and their config is a Secret of the user's. They name no ports, which Podman refuses on the host's network.
	gateway, charted := read[corev1.Pod](t, "gateway.yaml").Spec, r.gateway.Spec.Template.Spec
	same(t, "the config's mode", gateway.Volumes[1].Secret.DefaultMode, charted.Volumes[1].Projected.DefaultMode)
	charted.NodeSelector, charted.Volumes[1].VolumeSource = nil, gateway.Volumes[1].VolumeSource
	charted.Containers[0].Ports = nil
	same(t, "gateway.yaml", charted, gateway)

	hold, chartedHold := read[appsv1.DaemonSet](t, "hold.yaml").Spec, r.hold.Spec
	chartedHold.Selector, chartedHold.Template.Labels, chartedHold.Template.Spec.NodeSelector = hold.Selector, hold.Template.Labels, nil
	same(t, "hold.yaml", chartedHold, hold)

	// The sidecar's controller decides on the config, and must not start before pluto is ready. What it declares ends with the boot.
	sidecar, pluto := read[corev1.Pod](t, "sidecar.yaml").Spec.InitContainers[0], render(t, `stateDirectory: ""`).pluto()
	pluto.RestartPolicy, pluto.Args, pluto.StartupProbe.Exec = sidecar.RestartPolicy, pluto.Args[:1], pluto.ReadinessProbe.Exec
	pluto.Ports = nil
	same(t, "sidecar.yaml", pluto, sidecar)
}

func TestBothPodsAreOnTheSameNodes(t *testing.T) {
	r := render(t, `
tolerations: [{key: edge, operator: Exists}]
affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]}}}
podLabels: {app.kubernetes.io/component: mine, team: net}
resources: {limits: {memory: 1Gi}}`)
	for _, set := range []appsv1.DaemonSet{r.gateway, r.hold} {
		pod := set.Spec.Template
		asksForLittle(t, set.Name, pod.Spec)
		if set.Namespace != "edge" || pod.Spec.NodeSelector["ipsec"] != "gateway" || len(pod.Spec.Tolerations) != 1 || pod.Spec.Affinity == nil {
			t.Errorf("%s is placed by %+v", set.Name, pod.Spec)
		}
		if !labels.SelectorFromSet(set.Spec.Selector.MatchLabels).Matches(labels.Set(pod.Labels)) || pod.Labels["team"] != "net" {
			t.Errorf("%s selects %v, and its pods have %v", set.Name, set.Spec.Selector, pod.Labels)
		}
	}
	limits := r.pluto().Resources.Limits
	same(t, "the memory limit", "1Gi", limits.Memory().String())
}

func TestAllContainersShareTheStoredGuards(t *testing.T) {
	r := render(t, "stateDirectory: /data/ipsec\nmetrics: {enabled: true}")
	gateway, hold := r.gateway.Spec.Template.Spec, r.hold.Spec.Template.Spec
	same(t, "the init container's command", "pluto-supervisor guard || true", gateway.InitContainers[0].Command[2])
	for _, pod := range []corev1.PodSpec{gateway, hold} {
		volume := pod.Volumes[len(pod.Volumes)-1]
		same(t, "the node's directory", "/data/ipsec", volume.HostPath.Path)
		for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
			mount := c.VolumeMounts[len(c.VolumeMounts)-1]
			same(t, c.Name, []string{volume.Name, "PLUTO_SUPERVISOR_STATE_DIR", mount.MountPath}, []string{mount.Name, c.Env[0].Name, c.Env[0].Value})
		}
	}
	same(t, "the gateway's other variable", "NODE_IP", r.pluto().Env[1].Name)
}

// An upgrade with --reuse-values from a chart that had no such value leaves it out.
func TestWithoutAStateDirectoryNothingIsStored(t *testing.T) {
	for _, values := range []string{`stateDirectory: ""`, "stateDirectory: null"} {
		out, err := template(chart, someNodes+values)
		must(t, err)
		if strings.Contains(out, "initContainers") || strings.Contains(out, "STATE_DIR") || strings.Contains(out, "/var/lib") {
			t.Errorf("%s gives\n%s", values, out)
		}
	}
}

func TestRollout(t *testing.T) {
	r := render(t, "rollout: {maxUnavailable: 25%, minReadySeconds: 1000000, readyWhen: converged}\nhold: {cleanupAfterSeconds: 300}")
	update := r.gateway.Spec.UpdateStrategy.RollingUpdate
	same(t, "surge and unavailable", []string{"0", "25%"}, []string{update.MaxSurge.String(), update.MaxUnavailable.String()})
	same(t, "minReadySeconds", 1000000, r.gateway.Spec.MinReadySeconds)
	same(t, "readiness", []string{"pluto-supervisor", "probe", "converged"}, r.pluto().ReadinessProbe.Exec.Command)
	if hold := r.hold.Spec.Template.Spec; *hold.TerminationGracePeriodSeconds <= 600 || !slices.Contains(hold.Containers[0].Args, "--cleanup-after=300s") {
		t.Errorf("hold would be killed before its cleanup: %+v", hold)
	}
}

func TestAChangedConfigReplacesNoPod(t *testing.T) {
	before, after := render(t, ""), render(t, "setup: uniqueids=no\nconnections: conn c\nsecrets: a key")
	same(t, "the gateway", before.gateway, after.gateway)
	same(t, "hold", before.hold, after.hold)
}

func TestUsersTextStaysText(t *testing.T) {
	const odd = "  {{ .Release.Name }} $(HOME) \"quoted\" 'too' \\n: yes # ü\n---\n\tkind: Pod\n"
	quoted, err := json.Marshal(odd)
	must(t, err)
	r := render(t, fmt.Sprintf("connections: %[1]s\nsecrets: %[1]s\nextraArgs: [%[1]s]\npodAnnotations: {note: %[1]s}\n", quoted)+
		"setup: \"a={{ b }}\\n\\n   c=yes\"\nexistingSecret: '123'\nimage: {tag: '1.10'}")
	same(t, "the files", []string{odd, odd, "config setup\n\ta={{ b }}\n\tc=yes\n"},
		[]string{string(r.secret.Data["values.conf"]), string(r.secret.Data["values.secrets"]), string(r.secret.Data["values-setup.conf"])})
	same(t, "the argument", strings.ReplaceAll(odd, "$", "$$"), r.pluto().Args[len(r.pluto().Args)-1])
	same(t, "the annotation", odd, r.gateway.Spec.Template.Annotations["note"])
	same(t, "the Secret", "123", r.gateway.Spec.Template.Spec.Volumes[1].Projected.Sources[1].Secret.Name)
	same(t, "the image", "localhost/pluto-supervisor:1.10", r.pluto().Image)
}

// A reload refuses to remove connections for a file that has become empty.
func TestNoFileIsEmpty(t *testing.T) {
	files := render(t, "secrets: null").secret.Data
	for _, name := range []string{"values.conf", "values.secrets", "values-setup.conf"} {
		if !bytes.HasPrefix(files[name], []byte("#")) {
			t.Errorf("%s has %q", name, files[name])
		}
	}
}

func TestTheCAComesFromTheSecretOrTheValues(t *testing.T) {
	const pem = "-----BEGIN CERTIFICATE-----"
	for ca, from := range map[string]string{"": "tls", pem: "vpn-config"} {
		r := render(t, fmt.Sprintf("certificate: {existingSecret: tls, ca: %q}", ca))
		asksForLittle(t, "the gateway", r.gateway.Spec.Template.Spec)
		var files []string
		for _, source := range r.gateway.Spec.Template.Spec.Volumes[2].Projected.Sources {
			for _, item := range source.Secret.Items {
				files = append(files, source.Secret.Name+"/"+item.Path)
			}
		}
		same(t, "the files", []string{"tls/tls.crt", "tls/tls.key", from + "/ca.crt"}, files)
		same(t, "the chart's CA", ca, string(r.secret.Data["ca.crt"]))
		same(t, "the flag", "--cert-dir="+r.pluto().VolumeMounts[2].MountPath, r.pluto().Args[3])
	}
}

func TestMetricsAreOffUntilAskedFor(t *testing.T) {
	if r := render(t, ""); r.podMonitor.Kind != "" || r.rules.Kind != "" || strings.Contains(strings.Join(r.pluto().Args, " "), "--listen") {
		t.Errorf("have %+v", r)
	}
	r := render(t, "metrics: {enabled: true, address: '::', port: 9000, podMonitor: {enabled: true, labels: {release: monitoring}}}")
	var monitor struct {
		Selector            metav1.LabelSelector
		PodMetricsEndpoints []struct{ Port string }
	}
	must(t, json.Unmarshal(r.podMonitor.Spec, &monitor))
	port := r.pluto().Ports[2]
	same(t, "the monitor's pods", *r.gateway.Spec.Selector, monitor.Selector)
	same(t, "the monitor's port and label", []string{port.Name, "monitoring"}, []string{monitor.PodMetricsEndpoints[0].Port, r.podMonitor.Metadata.Labels["release"]})
	same(t, "the flag", fmt.Sprint("--listen=[::]:", port.ContainerPort), r.pluto().Args[3])
}

func TestAPackagedChartHasTheShippedRules(t *testing.T) {
	dir := t.TempDir()
	_, err := helm("", "package", chart, "--destination", dir, "--version", "1.0.0")
	must(t, err)
	want, err := yaml.YAMLToJSON([]byte(text(t, alerts)))
	must(t, err)
	r := renderFrom(t, filepath.Join(dir, "pluto-supervisor-1.0.0.tgz"), "metrics: {enabled: true, rules: {enabled: true}}")
	same(t, "the rules", want, []byte(r.rules.Spec))
}

func TestBadValuesAreNamed(t *testing.T) {
	if _, err := template(chart, ""); err == nil || !strings.Contains(err.Error(), "choose the gateway's nodes") {
		t.Errorf("without nodes: %v", err)
	}
	for values, want := range map[string]string{
		"conections: x":               "conections",
		"connections: {a: {left: b}}": "connections",
		`connections: " \n"`:          "connections is empty",
		`secrets: ""`:                 "secrets is empty",
		"metrics: {enabled: true, rules: {enabled: true, disabled: [PlutoNope]}}": "there are only",
		"keepFor: 8":                                       "keepFor",
		"image: {tag: 1.10}":                               "tag",
		"existingSecret: My_Secret":                        "existingSecret",
		"existingSecret: vpn-config":                       "give yours another name",
		"rollout: {maxUnavailable: 0}":                     "maxUnavailable",
		"rollout: {readyWhen: up}":                         "readyWhen",
		"hold: {cleanupAfterSeconds: 0}":                   "cleanupAfterSeconds",
		"runDirectory: /run":                               "runDirectory",
		"stateDirectory: /var":                             "stateDirectory",
		"metrics: {port: 70000}":                           "port",
		"metrics: {address: '10.0.0.1:80'}":                "address",
		"metrics: {rules: {enabled: true}}":                "need metrics.enabled",
		"certificate: {existingSecret: tls, ca: ca.pem}":   "BEGIN CERTIFICATE",
		"certificate: {ca: '-----BEGIN CERTIFICATE-----'}": "needs certificate.existingSecret",
		"setup: config setup":                              "leave out its heading",
		"metrics: {enabled: true, address: 127.0.0.1, podMonitor: {enabled: true}}": "loopback",
	} {
		if _, err := template(chart, someNodes+values); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: want an error with %q, have %v", values, want, err)
		}
	}
}

func TestTheUsualValues(t *testing.T) {
	r := render(t, `
fullnameOverride: edge
commonLabels: {team: net}
dnsPolicy: ClusterFirstWithHostNet
extraEnv: [{name: A, value: b}]
initContainers: [{name: mine, image: busybox}]
metrics: {dashboard: {enabled: true}}`)
	pod := r.gateway.Spec.Template
	same(t, "the names", []string{"edge-gateway", "edge-config"}, []string{r.gateway.Name, pod.Spec.Volumes[1].Projected.Sources[0].Secret.Name})
	same(t, "the labels", []string{"net", "net", "0.2.0"}, []string{r.secret.Labels["team"], pod.Labels["team"], r.hold.Labels["app.kubernetes.io/version"]})
	same(t, "the resolver", corev1.DNSClusterFirstWithHostNet, pod.Spec.DNSPolicy)
	same(t, "the variable", corev1.EnvVar{Name: "A", Value: "b"}, r.pluto().Env[1])
	same(t, "the init containers", []string{"guard", "mine"}, []string{pod.Spec.InitContainers[0].Name, pod.Spec.InitContainers[1].Name})
	same(t, "the dashboard", text(t, "../grafana/dashboard.json"), r.dashboard.Data["pluto-supervisor.json"])
}

func TestAlertsCanBeTuned(t *testing.T) {
	r := render(t, "metrics: {enabled: true, rules: {enabled: true, disabled: [PlutoTunnelDown], overrides: {PlutoNotReady: {for: 77m, labels: {severity: page}}}}}")
	rules := string(r.rules.Spec)
	if strings.Contains(rules, "PlutoTunnelDown") || !strings.Contains(rules, `"expr":"pluto_supervisor_ready == 0","for":"77m","labels":{"severity":"page"}`) {
		t.Errorf("have %s", rules)
	}
}

func TestAsASubchart(t *testing.T) {
	parent := t.TempDir()
	_, err := helm("", "package", chart, "--destination", filepath.Join(parent, "charts"))
	must(t, err)
	const dependency = "dependencies: [{name: pluto-supervisor, version: '*', condition: pluto-supervisor.enabled}]"
	must(t, os.WriteFile(filepath.Join(parent, "Chart.yaml"), []byte("apiVersion: v2\nname: parent\nversion: 1.0.0\n"+dependency), 0o644))
	for _, enabled := range []bool{true, false} {
		out, err := template(parent, fmt.Sprintf("pluto-supervisor: {enabled: %v, nodeSelector: {ipsec: gateway}}", enabled))
		must(t, err)
		same(t, "whether there is a gateway", enabled, strings.Contains(out, "vpn-gateway"))
	}
}

func TestLint(t *testing.T) {
	_, err := helm(someNodes, "lint", "--strict", chart, "--values", "-")
	must(t, err)
}
