// Package lab runs Go tests against real pluto and real ESP, inside a QEMU guest.
//
// Main turns a test binary into its own launcher: outside the guest it builds the supervisor and the tests,
// boots the guest, and runs them there with the same flags. Inside, a test makes a Net of Hosts, sends Flows
// across it, and reads three meters: lost datagrams, cleartext on the wire, and the kernel's SAs and policies.
package lab

import (
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

//go:embed guest/init.sh
var initScript []byte

const (
	// Files is where the guest has the supervisor, packaging/ and whatever Main's prepare function added.
	Files = "/lab/files"
	// Out is a directory of the guest whose files end up in the checkout's build/lab/.
	Out = "/lab/out"

	insideVariable = "LAB_INSIDE_GUEST"
)

// Main runs the tests of the calling package in the guest, and returns their exit code.
// Before the boot, prepare may put more into files, the directory that the guest sees as Files.
func Main(m *testing.M, prepare func(checkout, files string) error) int {
	flag.Parse()
	if os.Getenv(insideVariable) != "" {
		if err := pinUDPEncap(); err != nil && !Native() {
			fmt.Println("lab:", err)
			return 1
		}
		return m.Run()
	}
	code, err := launch(prepare)
	if err != nil {
		fmt.Println("lab:", err)
		return 1
	}
	return code
}

func launch(prepare func(checkout, files string) error) (int, error) {
	cache, err := cacheDir()
	if err != nil {
		return 0, err
	}
	turn, err := takeTurn(cache)
	if err != nil {
		return 0, err
	}
	defer turn.Close()
	if err := installTools(); err != nil {
		return 0, err
	}
	image, err := ensureImage(cache)
	if err != nil {
		return 0, err
	}
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return 0, fmt.Errorf("finding the checkout: %w", err)
	}
	checkout := filepath.Dir(strings.TrimSpace(string(module)))
	work, err := os.MkdirTemp("", "lab")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(work)
	if err := pack(checkout, work, prepare); err != nil {
		return 0, err
	}
	r := runner{image: image, work: work, out: filepath.Join(checkout, "build", "lab")}
	switch {
	case Native():
		return r.natively()
	case *split:
		return r.inTwoPasses()
	default:
		return r.inGuest()
	}
}

// A runner runs the tests that pack has left in work, with this process's flags and then those that its methods are given.
type runner struct{ image, work, out string }

func (r runner) inGuest(flags ...string) (int, error) {
	if err := r.writeRunScript(flags); err != nil {
		return 0, err
	}
	kernel, err := ensureKernel(r.image, r.work)
	if err != nil {
		return 0, err
	}
	if err := loud(exec.Command("tar", "-cf", filepath.Join(r.work, "in.tar"), "-C", filepath.Join(r.work, "in"), ".")).Run(); err != nil {
		return 0, err
	}
	fmt.Println("lab: booting the guest")
	err = boot(kernel, r.image, r.work)
	code := 0
	if err == nil {
		code, err = unpack(r.work, r.out)
	}
	if err != nil {
		console, _ := os.ReadFile(filepath.Join(r.work, "console"))
		return 0, fmt.Errorf("%w; the guest's console said:\n%s", err, console)
	}
	return code, nil
}

func (r runner) writeRunScript(flags []string) error {
	return os.WriteFile(filepath.Join(r.work, "in", "run.sh"), []byte(runScript(slices.Concat(os.Args[1:], flags))), 0o644)
}

// pack fills the directory "in" of work, which the tests see as /lab.
func pack(checkout, work string, prepare func(checkout, files string) error) error {
	dir := filepath.Join(work, "in")
	files := filepath.Join(dir, "files")
	if err := os.MkdirAll(files, 0o755); err != nil {
		return err
	}
	for _, args := range [][]string{
		buildCommand(checkout, files),
		{"go", "test", "-c", "-ldflags=-s", "-tags=" + buildTags(), "-o", filepath.Join(dir, "tests"), "."},
	} {
		cmd := loud(exec.Command(args[0], args[1:]...))
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH=amd64")
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%s: %w", strings.Join(args, " "), err)
		}
	}
	if err := packTrees(files); err != nil {
		return err
	}
	if prepare != nil {
		if err := prepare(checkout, files); err != nil {
			return err
		}
	}
	return os.WriteFile(filepath.Join(dir, "init.sh"), initScript, 0o644)
}

func buildTags() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			if setting.Key == "-tags" {
				return setting.Value
			}
		}
	}
	return ""
}

// runScript repeats this process's flags, less those that name files outside the guest.
func runScript(args []string) string {
	script := "GORACE=" + Quote(raceOptions) + " " + insideVariable + "=1 /lab/tests"
	for _, arg := range args {
		if !strings.HasPrefix(arg, "-test.testlogfile") && !strings.HasPrefix(arg, "-test.gocoverdir") {
			script += " " + Quote(arg)
		}
	}
	return script + "\n"
}

// Quote makes s one word for the shell.
func Quote(s string) string {
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// Both leave out what is slow under emulation, such as copies that go byte by byte, and hardening.
const (
	guestCPU      = "max,la57=off,erms=off,fsrm=off,smap=off,smep=off,pku=off,avx=off,avx2=off,f16c=off,fma=off,vaes=off"
	kernelOptions = "console=ttyS0 quiet maxcpus=1 panic=-1 mitigations=off tsc=reliable cryptomgr.notests init_on_alloc=0 " +
		"hardened_usercopy=off randomize_kstack_offset=off"
)

// SecurityModules are those of the guest's kernel. A test may add one before Main.
var SecurityModules = []string{"lockdown", "capability"}

func boot(kernel, image, work string) error {
	results := filepath.Join(work, "out.tar")
	if err := errors.Join(os.WriteFile(results, nil, 0o644), os.Truncate(results, 64<<20)); err != nil {
		return err
	}
	cmd := loud(exec.Command("qemu-system-x86_64",
		"-accel", "tcg,thread=multi", "-cpu", guestCPU, "-smp", "2", "-m", "6144",
		"-nodefaults", "-no-reboot", "-display", "none", "-nic", "none",
		"-kernel", filepath.Join(kernel, "vmlinuz"), "-initrd", filepath.Join(kernel, "initrd"),
		"-append", kernelOptions+" lsm="+strings.Join(SecurityModules, ","),
		"-drive", "file="+filepath.Join(image, "disk.img")+",format=raw,if=virtio,snapshot=on",
		"-drive", "file="+filepath.Join(work, "in.tar")+",format=raw,if=virtio",
		"-drive", "file="+results+",format=raw,if=virtio",
		"-serial", "file:"+filepath.Join(work, "console"),
		"-device", "virtio-rng-pci", "-device", "virtio-serial-pci",
		"-chardev", "stdio,id=tests,signal=off", "-device", "virtserialport,chardev=tests",
	))
	cmd.Args = append(cmd.Args, extraDrives...)
	// QEMU takes the end of its standard input for a closed port.
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	defer stdin.Close()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	// The tests enforce their own -timeout; this one is for a guest that has hung.
	if limit, err := time.ParseDuration(flag.Lookup("test.timeout").Value.String()); err == nil && limit > 0 {
		defer time.AfterFunc(limit+45*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
	}
	return cmd.Wait()
}

// unpack moves the guest's files to out, and returns the tests' exit code.
func unpack(work, out string) (int, error) {
	exit := filepath.Join(out, "exit")
	if err := errors.Join(os.MkdirAll(out, 0o755), os.RemoveAll(exit)); err != nil {
		return 0, err
	}
	if err := loud(exec.Command("tar", "-xf", filepath.Join(work, "out.tar"), "-C", out)).Run(); err != nil {
		return 0, err
	}
	text, err := os.ReadFile(exit)
	if err != nil {
		return 0, errors.New("the guest stopped before the tests ended")
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}
