package health

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/nss"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/veto"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// Severity is how much a finding matters: with Fail, tunnels won't work; with Warn, a promise may not hold.
type Severity string

// The severities.
const (
	OK   Severity = "ok"
	Warn Severity = "warn"
	Fail Severity = "FAIL"
)

// A Finding is the result of one check. All but OK ones have a remedy, or share that of the next.
type Finding struct {
	Severity            Severity
	Check, Text, Remedy string
}

// A Doctor examines the host, and changes nothing on it.
type Doctor struct {
	Reaper    *proc.Reaper
	ExecDir   string
	Dir       rundir.Dir
	PlutoArgs libreswan.Args

	findings []Finding
}

// note records good if err is nil, and otherwise the error and its remedy.
func (d *Doctor) note(check, good string, severity Severity, err error, remedy string) bool {
	if err == nil {
		d.findings = append(d.findings, Finding{OK, check, good, ""})
	} else {
		d.findings = append(d.findings, Finding{severity, check, strings.Join(strings.Fields(err.Error()), " "), remedy})
	}
	return err == nil
}

// Examine runs every check.
func (d *Doctor) Examine(ctx context.Context) []Finding {
	release, setup := d.libreswan(ctx)
	d.capabilities(release, setup)
	d.esp()
	if !release.Version.Quirks().Flushes {
		d.note("veto", "not needed: this pluto doesn't flush XFRM", OK, nil, "")
	} else if !d.note("veto", "pluto's flush can be stopped", Warn, veto.Check(),
		"allow the seccomp system call with SECCOMP_FILTER_FLAG_NEW_LISTENER; until then SAs are restored after the flush, which costs a short gap") {
		_, err := proc.Find("nft")
		d.note("restore", "nft can cover the gap", Warn, err, "install nftables, or a few packets leave unprotected at each restart")
		if lockdown, _ := os.ReadFile("/sys/kernel/security/lockdown"); strings.Contains(string(lockdown), "[confidentiality]") {
			d.note("restore", "", Warn, xfrm.ErrKeysBlanked, "make the veto work: no SA can be restored here")
		}
	}
	dropIns := parseDropIns(d.unitProperties(ctx, "ipsec.service", "DropInPaths"))
	d.flushers(ctx, dropIns)
	if remedy, err := dropIns.checkOrder(); err != nil {
		d.note("drop-in", "", Warn, err, remedy)
	}
	d.holdUnit(ctx)
	d.selinux()
	d.note("run directory", fmt.Sprintf("%s is short enough for its sockets", d.Dir), Fail, d.Dir.CheckLength(), "choose a shorter --rundir")
	var files unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	const enough = 4096
	if err == nil && files.Max < enough {
		err = fmt.Errorf("the limit of %d descriptors is below the %d that a full gate may need", files.Max, enough)
	}
	d.note("descriptors", fmt.Sprint("the limit is ", files.Max), Warn, err, "raise it: LimitNOFILE= in the unit, or ulimit -n")
	return d.findings
}

func (d *Doctor) libreswan(ctx context.Context) (release libreswan.Release, setup libreswan.Setup) {
	install, err := libreswan.Locate(d.Reaper, d.ExecDir)
	if err == nil {
		release, err = install.Release(ctx)
	}
	if !d.note("libreswan", fmt.Sprintf("version %s, %s", release.Version, install.Pluto), Fail, err, "install Libreswan 4 or 5") {
		return release, setup
	}
	scratch, scratchErr := os.MkdirTemp("", "doctor")
	if scratchErr == nil {
		defer os.RemoveAll(scratch)
		d.calibration(ctx, install, scratch+"/tape.ctl")
	} else {
		d.note("libreswan", "", Warn, fmt.Errorf("its programs can't be tried: %w", scratchErr), "set TMPDIR to a directory that can be written")
	}
	// Libreswan could hang on files that are past the limits.
	config := libreswan.ConfigTree(d.PlutoArgs.ConfigPath())
	checkup := libreswan.Checkup{Refusal: config.Check()}
	if checkup.Refusal == nil {
		checkup = install.Check(ctx, d.PlutoArgs, libreswan.InPlace(config.Root))
	}
	if !d.note("config", `Libreswan can read it; "pluto-supervisor check" also tries its values`, Fail, checkup.Refusal, "correct the file") {
		return release, setup
	}
	setup = checkup.Setup
	d.cleartext(ctx, install, checkup.Autos)
	if err := libreswan.SecretsTree(setup.Secrets).Check(); err != nil {
		d.note("secrets", "", Fail, err, "correct the file")
	}
	d.certificates(ctx, setup)
	if checkup.Shortfall != nil {
		d.note("config", "", Warn, checkup.Shortfall, "install addconn and pluto from one package")
	}
	// Without a database the selftest fails, and a start would make one first.
	if setup.HasNSS() && !install.Openswan && scratchErr == nil {
		d.note("pluto", "it passes its selftest with these arguments", Fail, install.Selftest(ctx, d.PlutoArgs, scratch), "mend what pluto names")
	}
	if release.Version.Quirks().Wedges {
		if !setup.NoHelpers {
			err = errors.New("in Libreswan 4.6 to 4.15 an initiate that crosses the peer's can lose its timer and never end; the supervisor then restarts pluto")
		}
		d.note("helpers", "nhelpers=0 keeps crossing exchanges from wedging", Warn, err,
			`set nhelpers=0 in "config setup", which prevents it by doing the crypto on pluto's main thread, or upgrade to Libreswan 5`)
	}
	return release, setup
}

// certificates says nothing of a database that has none.
func (d *Doctor) certificates(ctx context.Context, setup libreswan.Setup) {
	if !setup.HasNSS() {
		return
	}
	items, err := nss.Read(ctx, d.Reaper, setup.NSSDir)
	if err != nil {
		d.note("certificates", "", Warn, err, "run doctor as root, with certutil installed")
		return
	}
	var certificates []status.Certificate
	for _, item := range items {
		certificates = append(certificates, item.Certificate)
	}
	if len(certificates) > 0 {
		first := slices.MinFunc(certificates, func(a, b status.Certificate) int { return a.Expires.Compare(b.Expires) })
		d.note("certificates", fmt.Sprintf("the first to expire is %q, on %s", first.Name, first.Expires.Format(time.DateOnly)), Warn,
			status.Expiring(certificates, time.Now()), `import the new one with "ipsec import", certutil or crlutil, and run "pluto-supervisor reload"`)
	}
}

func (d *Doctor) calibration(ctx context.Context, install libreswan.Install, socket string) {
	_, err := whack.Calibrate(ctx, install, socket)
	if err == nil {
		d.note("calibration", "whack's requests can be recorded and replayed", OK, nil, "")
		return
	}
	d.note("calibration", "", Warn, fmt.Errorf("%s: %w", status.BasicTier, err), "for the full tier, install whack, addconn and pluto from one package of Libreswan 4.6 or later")
	if _, err := whack.LearnRelay(ctx, install, socket); err != nil {
		d.note("whack", "", Fail, err, "install whack and pluto from one package")
	}
}

func (d *Doctor) capabilities(release libreswan.Release, setup libreswan.Setup) {
	missing, err := libreswan.MissingCapabilities(release, setup)
	if len(missing) == 0 {
		d.note("capabilities", "pluto will have all that it needs", Fail, err, "allow the capget system call")
	}
	for _, c := range missing {
		severity := Warn
		if c.Vital {
			severity = Fail
		}
		d.note("capabilities", "", severity, errors.New(c.String()), "run as root, and in a container add the capability "+c.Name)
	}
}

// holdUnit is for a host whose ipsec.service runs the supervisor.
func (d *Doctor) holdUnit(ctx context.Context) {
	const unit = "pluto-supervisor-hold.service"
	if !strings.Contains(d.unitProperties(ctx, "ipsec.service", "ExecStart"), "pluto-supervisor") {
		return
	}
	var err error
	if !strings.Contains(d.unitProperties(ctx, unit, "LoadState"), "=loaded") {
		err = errors.New(unit + " is not installed, so NAT-T traffic stops whenever ipsec.service has failed")
	}
	d.note("hold", unit+" keeps NAT-T flowing while ipsec.service has failed", Warn, err, "install the units that come with the drop-in, and run systemctl daemon-reload")
}

// unitProperties is empty on a host without systemd.
func (d *Doctor) unitProperties(ctx context.Context, unit, properties string) string {
	systemctl, err := proc.Find("systemctl")
	if err != nil {
		return ""
	}
	out, err := d.Reaper.Run(ctx, systemctl, "show", "--property="+properties, unit)
	if err != nil {
		return ""
	}
	return out
}

// flushers looks for what would wipe the kept SAs behind our back.
func (d *Doctor) flushers(ctx context.Context, dropIns dropIns) {
	before := len(d.findings)
	remedy, err := checkCommands(d.unitProperties(ctx, "ipsec.service", "ExecStartPre,ExecStart,ExecStop,ExecStopPost"), dropIns)
	if err != nil {
		d.note("flush", "", Warn, err, remedy)
	}
	for _, p := range proc.All() {
		if !proc.SameFile(fmt.Sprintf("/proc/%d/ns/net", p.Pid), "/proc/self/ns/net") {
			continue
		}
		args := proc.Args(p.Pid)
		supervised := proc.SameFile(fmt.Sprintf("/proc/%d/exe", p.Pid), "/proc/self/exe") ||
			strings.HasSuffix(libreswan.Args(args).Value(libreswan.OptRundir, ""), rundir.Dir("/").Private())
		switch {
		case p.Name == "pluto" && !supervised && libreswan.Args(args).Value(libreswan.OptRundir, rundir.Default) == string(d.Dir):
			d.note("stock pluto", "", Warn, fmt.Errorf("pluto (pid %d) is an IKE daemon without a supervisor; a switch keeps its tunnels, and a stop would end them", p.Pid), howToSwitch(p.Pid))
		case p.Name == "pluto" && !supervised, strings.HasPrefix(p.Name, "charon"):
			d.note("flush", "", Warn, fmt.Errorf("%s (pid %d) is an IKE daemon without a supervisor, and may flush XFRM when it starts or stops", p.Name, p.Pid),
				"stop it, or move it to another network namespace")
		case slices.ContainsFunc(args, func(arg string) bool { return strings.HasSuffix(arg, "/ovs-monitor-ipsec") }) && !slices.Contains(args, "--no-restart-ike-daemon"):
			d.note("flush", "", Warn, fmt.Errorf(`ovs-monitor-ipsec (pid %d) runs "ipsec restart" whenever it starts`, p.Pid), "start it with --no-restart-ike-daemon")
		}
	}
	if len(d.findings) == before {
		d.note("flush", "found nothing that flushes XFRM", OK, nil, "")
	}
}

func howToSwitch(pid int) string {
	if status.IsInStockUnit(fmt.Sprint(pid)) {
		return `leave it running, install the package, and run "systemctl restart ipsec"`
	}
	return fmt.Sprintf(`run "kill -9 %d", which leaves the tunnels in the kernel, and then "pluto-supervisor run"`, pid)
}

func (d *Doctor) esp() {
	err := xfrm.CheckESP()
	remedy := "load the esp4 module (modprobe esp4), or use a kernel built with CONFIG_INET_ESP"
	if errors.Is(err, unix.EPERM) {
		remedy = "run doctor again with the capability NET_ADMIN"
	}
	d.note("esp", "the kernel accepts ESP SAs", Fail, err, remedy)
}

// WriteFindings prints them, and reports whether none is a failure.
func WriteFindings(w io.Writer, findings []Finding) bool {
	for _, f := range findings {
		if fmt.Fprintf(w, "%-4s  %-13s  %s\n", f.Severity, f.Check, f.Text); f.Remedy != "" {
			fmt.Fprintf(w, "%21sremedy: %s\n", "", f.Remedy)
		}
	}
	return !slices.ContainsFunc(findings, func(f Finding) bool { return f.Severity == Fail })
}
