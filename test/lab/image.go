package lab

import (
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
)

//go:embed guest/build.sh
var buildScript []byte

//go:embed guest/kernel.sh
var kernelScript string

// kernelVariable names the Debian suite whose kernel the guest is to boot, in place of trixie's.
const kernelVariable = "LAB_KERNEL"

// cacheDir holds the guest image between runs, outside the checkout.
func cacheDir() (string, error) {
	dir := os.Getenv("LAB_CACHE")
	if dir == "" {
		base, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("%w: set LAB_CACHE to a directory for the guest image", err)
		}
		dir = filepath.Join(base, "pluto-supervisor")
	}
	return dir, os.MkdirAll(dir, 0o755)
}

// takeTurn blocks until no other lab runs on this machine: a second guest would starve the first
// and spoil its measurements. The turn lasts until the file is closed.
func takeTurn(cache string) (*os.File, error) {
	f, err := os.Create(filepath.Join(cache, "lock"))
	if err != nil {
		return nil, err
	}
	if syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil {
		return f, nil
	}
	fmt.Println("lab: waiting for another guest to finish")
	return f, syscall.Flock(int(f.Fd()), syscall.LOCK_EX)
}

// installTools installs the Debian packages that this machine lacks.
func installTools() error {
	var missing []string
	for program, pkg := range map[string]string{
		"/usr/bin/qemu-system-x86_64": "qemu-system-x86",
		"/usr/bin/mmdebstrap":         "mmdebstrap",
		"/sbin/mkfs.ext4":             "e2fsprogs",
	} {
		if _, err := os.Stat(program); err != nil {
			missing = append(missing, pkg)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	fmt.Println("lab: installing", missing)
	// One unreachable source must not stop an install that doesn't need it.
	const script = `apt-get -qq update; DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends debian-archive-keyring "$@"`
	if err := loud(asRoot(append([]string{"sh", "-c", script, "sh"}, missing...)...)).Run(); err != nil {
		return fmt.Errorf("installing %v: %w: the lab needs Debian, and root or sudo", missing, err)
	}
	return nil
}

// ensureImage returns the directory of the guest's kernel, initrd and disk, building them if the recipe has changed.
func ensureImage(cache string) (string, error) {
	dir := filepath.Join(cache, fmt.Sprintf("guest-%.6x", sha256.Sum256(buildScript)))
	if _, err := os.Stat(filepath.Join(dir, "disk.img")); err == nil {
		return dir, nil
	}
	fmt.Printf("lab: building the guest in %s (once; a few minutes)\n", dir)
	script := filepath.Join(cache, "build.sh")
	if err := os.WriteFile(script, buildScript, 0o644); err != nil {
		return "", err
	}
	// In a mount namespace, so that a failed build leaves nothing mounted.
	if err := loud(asRoot("unshare", "--mount", "sh", script, dir)).Run(); err != nil {
		return "", fmt.Errorf("building the guest: %w", err)
	}
	return dir, nil
}

// ensureKernel returns the directory of the kernel and initrd to boot, and copies another kernel's modules to where the guest finds them.
func ensureKernel(image, work string) (string, error) {
	suite := os.Getenv(kernelVariable)
	if suite == "" {
		return image, nil
	}
	if !regexp.MustCompile(`^[a-z]+(-backports)?$`).MatchString(suite) {
		return "", fmt.Errorf("%s is %q: name a suite of Debian, such as bullseye, bookworm or trixie-backports", kernelVariable, suite)
	}
	dir := filepath.Join(image, fmt.Sprintf("kernel-%s-%.6x", suite, sha256.Sum256([]byte(kernelScript))))
	modules := filepath.Join(dir, "modules")
	if _, err := os.Stat(modules); err != nil {
		fmt.Println("lab: installing the kernel of", suite)
		if err := loud(asRoot("unshare", "--mount", "sh", "-c", kernelScript, "sh", dir, suite, image)).Run(); err != nil {
			return "", fmt.Errorf("installing the kernel of %s: %w", suite, err)
		}
	}
	return dir, loud(exec.Command("cp", "-r", modules, filepath.Join(work, "in"))).Run()
}

func asRoot(argv ...string) *exec.Cmd {
	if os.Geteuid() != 0 {
		argv = append([]string{"sudo"}, argv...)
	}
	return exec.Command(argv[0], argv[1:]...)
}

func loud(cmd *exec.Cmd) *exec.Cmd {
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}
