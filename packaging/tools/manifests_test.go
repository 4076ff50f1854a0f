// Package tools has the build tools, in a module of their own so that the binary's doesn't depend on them.
package tools

import (
	"os"
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func read[T corev1.Pod | appsv1.DaemonSet](t *testing.T, name string) (object T) {
	t.Helper()
	text, err := os.ReadFile("../kubernetes/" + name)
	if err == nil {
		err = yaml.UnmarshalStrict(text, &object)
	}
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return object
}

func needless(c corev1.Capability) bool {
	return !slices.Contains([]corev1.Capability{"NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW", "AUDIT_WRITE"}, c)
}

// ownDirectories are all that a pod may have of its node's files.
var ownDirectories = []string{"/run/pluto-supervisor", "/var/lib/pluto-supervisor"}

func asksForLittle(t *testing.T, name string, spec corev1.PodSpec) {
	t.Helper()
	if spec.HostPID || spec.SecurityContext.SeccompProfile.Type != corev1.SeccompProfileTypeRuntimeDefault {
		t.Errorf("%s has the host's processes, or not the default seccomp profile", name)
	}
	for _, c := range slices.Concat(spec.InitContainers, spec.Containers) {
		if s := c.SecurityContext; s.Privileged != nil || !slices.Contains(s.Capabilities.Drop, "ALL") || slices.ContainsFunc(s.Capabilities.Add, needless) {
			t.Errorf("%s: %s asks for %v", name, c.Name, s)
		}
		for _, mount := range c.VolumeMounts {
			fits := func(v corev1.Volume) bool {
				return v.Name == mount.Name && (v.HostPath == nil || slices.Contains(ownDirectories, v.HostPath.Path))
			}
			if !slices.ContainsFunc(spec.Volumes, fits) {
				t.Errorf("%s: the volume %s is missing, or is the host's", name, mount.Name)
			}
		}
	}
}

func TestManifestsFitTheAPIAndAskForLittle(t *testing.T) {
	asksForLittle(t, "gateway", read[corev1.Pod](t, "gateway.yaml").Spec)
	asksForLittle(t, "sidecar", read[corev1.Pod](t, "sidecar.yaml").Spec)
	asksForLittle(t, "hold", read[appsv1.DaemonSet](t, "hold.yaml").Spec.Template.Spec)
}
