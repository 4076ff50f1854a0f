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

//go:embed guest/selinux.sh
var selinuxScript string

const selinuxDisk = "selinux.img"

// PackSELinux makes the disk of a system with SELinux's reference policy, on which rpm has installed a package. It runs outside the guest.
func PackSELinux(rpm, files string) error {
	cache, err := cacheDir()
	if err != nil {
		return err
	}
	image, err := ensureImage(cache)
	if err != nil {
		return err
	}
	root := filepath.Join(image, fmt.Sprintf("selinux-%.6x", sha256.Sum256([]byte(selinuxScript))))
	if _, err := os.Stat(root); err != nil {
		fmt.Println("lab: installing Debian with SELinux (once; a few minutes)")
		if err := loud(asRoot("unshare", "--mount", "sh", "-c", selinuxScript, "sh", root, image)).Run(); err != nil {
			return fmt.Errorf("installing Debian with SELinux: %w", err)
		}
	}
	// Debian's rpm knows nothing of the Libreswan that dpkg has installed. Linux 6.12 loads no policy of a version above 33.
	const script = `mount -t tmpfs tmpfs /mnt; cp -a "$1/." /mnt; cp "$2" /mnt/tmp/package.rpm; mount -t proc proc /mnt/proc
		echo policy-version=33 >>/mnt/etc/selinux/semanage.conf; rm /mnt/etc/selinux/default/policy/*
		chroot /mnt rpm --install --nodeps /tmp/package.rpm
		umount /mnt/proc; rm -r /mnt/var/lib/selinux /mnt/usr/share/selinux/default
		chroot /mnt setfiles -m /etc/selinux/default/contexts/files/file_contexts /
		/sbin/mkfs.ext4 -q -O ^has_journal -d /mnt "$3" 320M >/dev/null; chmod 644 "$3"`
	return loud(asRoot("unshare", "--mount", "sh", "-ec", script, "sh", root, rpm, filepath.Join(files, selinuxDisk))).Run()
}

// LoadSELinux loads that system's policy into the guest's kernel, where it stays, and returns the system. The policy is not yet enforced.
func LoadSELinux(t testing.TB) System {
	t.Helper()
	NeedGuest(t, "loads a policy for SELinux")
	const root = "/lab/roots/selinux"
	Must(t, os.MkdirAll(root, 0o755))
	Must(t, loud(exec.Command("modprobe", "loop")).Run())
	Must(t, loud(exec.Command("mount", "-o", "loop,ro", filepath.Join(Files, selinuxDisk), root)).Run())
	Must(t, unix.Mount("selinuxfs", "/sys/fs/selinux", "selinuxfs", 0, ""))
	policies, _ := filepath.Glob(root + "/etc/selinux/default/policy/policy.*") // the pattern is well formed
	if len(policies) != 1 {
		t.Fatalf("want one policy, have %q", policies)
	}
	policy, err := os.ReadFile(policies[0])
	Must(t, err)
	Must(t, os.WriteFile("/sys/fs/selinux/load", policy, 0))
	return System{Debian5.Name, root}
}
