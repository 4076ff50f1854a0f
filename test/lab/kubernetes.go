package lab

import (
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// This file makes a Kubernetes cluster of one node.

var (
	//go:embed guest/kubernetes.sh
	kubernetesScript string
	//go:embed guest/kubernetes-disk.sh
	kubernetesDiskScript string
)

// extraDrives are QEMU's options for a disk that is too large to be copied into the guest along with Files.
var extraDrives []string

const (
	kubernetesDevice = "/dev/vdd"
	kubernetesRoot   = "/lab/roots/kubernetes"
)

// PackKubernetes gives the guest the disk of a node, with the Kubernetes and Helm that are on PATH. It runs outside the guest.
// The node has the OCI archive that buildImage writes, with its own tag and the tag next. The last disk is used again if it had the same inputs.
func PackKubernetes(inputs []byte, buildImage func(archive string) error) error {
	kubelet, err := exec.LookPath("kubelet")
	if err != nil {
		return fmt.Errorf("%w: make test-deploy installs Kubernetes, and puts it on PATH", err)
	}
	cache, err := cacheDir()
	if err != nil {
		return err
	}
	image, err := ensureImage(cache)
	if err != nil {
		return err
	}
	root := filepath.Join(image, fmt.Sprintf("kubernetes-%.6x", sha256.Sum256([]byte(kubernetesScript))))
	if _, err := os.Stat(root); err != nil {
		fmt.Println("lab: installing Debian with containerd (once; a few minutes)")
		if err := loud(asRoot("unshare", "--mount", "sh", "-c", kubernetesScript, "sh", root, image)).Run(); err != nil {
			return fmt.Errorf("installing Debian with containerd: %w", err)
		}
	}
	disk := filepath.Join(cache, fmt.Sprintf("node-%.6x.img", sha256.Sum256(append([]byte(root+kubelet+kubernetesDiskScript), inputs...))))
	if _, err := os.Stat(disk); err != nil {
		if err := makeNodeDisk(disk, root, filepath.Dir(kubelet), buildImage); err != nil {
			return fmt.Errorf("making the node's disk: %w", err)
		}
	}
	extraDrives = []string{"-drive", "file=" + disk + ",format=raw,if=virtio,snapshot=on"}
	return nil
}

func makeNodeDisk(disk, root, programs string, buildImage func(archive string) error) error {
	fmt.Println("lab: making the node's disk")
	stale, _ := filepath.Glob(filepath.Join(filepath.Dir(disk), "node-*.img*")) // the pattern is well formed
	if err := loud(asRoot(append([]string{"rm", "-rf"}, stale...)...)).Run(); err != nil {
		return err
	}
	archive := disk + ".tar"
	defer os.Remove(archive)
	if err := buildImage(archive); err != nil {
		return err
	}
	return loud(asRoot("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child",
		"sh", "-c", kubernetesDiskScript, "sh", root, programs, archive, disk)).Run()
}

// LoadKubernetes mounts that disk, and returns its system. It serves one host at a time.
func LoadKubernetes(t testing.TB) System {
	t.Helper()
	NeedGuest(t, "runs a kubelet")
	Must(t, os.MkdirAll(kubernetesRoot, 0o755))
	Must(t, unix.Mount(kubernetesDevice, kubernetesRoot, "ext4", unix.MS_NOATIME, ""))
	t.Cleanup(func() { Must(t, unix.Unmount(kubernetesRoot, unix.MNT_DETACH)) })
	return System{Debian5.Name, kubernetesRoot}
}

// BootNode boots the first host of a Net, which has that system, and starts containerd, etcd and the API server.
func (h *Host) BootNode() {
	h.t.Helper()
	// A container's overlay can't be written to the host's own overlay.
	for _, dir := range []string{"/var/lib/containerd", "/var/lib/kubelet"} {
		h.Bind(kubernetesRoot+dir, dir)
	}
	Must(h.t, os.WriteFile(h.cgroup+"/cgroup.subtree_control", []byte("+cpu +memory +pids"), 0))
	h.Write("/etc/hosts", "127.0.0.1 localhost\n")
	h.Boot()
	// The kubelet reads the kernel's log for kills by lack of memory.
	h.Shell("mknod /dev/kmsg c 1 11; mount --make-rshared /; systemctl start --no-block dbus etcd kube-apiserver containerd")
}
