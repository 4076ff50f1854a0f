package bugreport

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/evidence"
)

// A Source is the supervisor that a report is about.
type Source struct {
	Version string
	Reaper  *proc.Reaper
	ExecDir string
	Dir     rundir.Dir
	// PlutoArgs may be empty. They are then those of the running pluto, if there is one.
	PlutoArgs libreswan.Args
}

// Gather takes what changes first: the status, the kernel's state and pluto's listings.
func (s Source) Gather(ctx context.Context) *Report {
	statusJSON, statusErr := health.Client{Dir: s.Dir}.Status(ctx)
	var status status.Status
	if statusErr == nil {
		statusErr = json.Unmarshal(statusJSON, &status)
	}
	args := s.argsOf(status.Pluto.Pid)
	setup := libreswan.ParseSetup(args, "")
	config := libreswan.ConfigTree(setup.Config)
	install, installErr := libreswan.Locate(s.Reaper, s.ExecDir)
	if installErr == nil && config.Check() == nil {
		setup, _ = install.ReadSetup(ctx, args, setup.Config) // the doctor says why not
	}
	secrets := libreswan.SecretsTree(setup.Secrets)
	r := &Report{secrets: blankingSecretsOf(filesWithinLimits(secrets))}

	r.add("status.json", string(statusJSON), statusErr)
	if statusErr == nil {
		r.add("status.txt", printed(func(w io.Writer) { _ = status.WriteTable(w) }), nil)
	}
	r.addKernel()
	if installErr == nil {
		r.addListings(ctx, install, s.Dir)
	}
	r.addEvidence(evidence.In(s.Dir))
	if events, err := (health.Client{Dir: s.Dir}).History(ctx, "", time.Time{}); statusErr == nil {
		r.add("history.txt", historyText(events), err)
	}
	if setup.LogFile != "" {
		text, err := endOfLog(setup.LogFile)
		r.add("pluto/log.txt", text, err)
	}
	r.addConfig(config, secrets)
	r.add("versions.txt", s.versions(ctx, install, status, args), installErr)
	doctor := health.Doctor{Reaper: s.Reaper, ExecDir: s.ExecDir, Dir: s.Dir, PlutoArgs: args}
	r.add("doctor.txt", printed(func(w io.Writer) { health.WriteFindings(w, doctor.Examine(ctx)) }), nil)
	return r
}

func historyText(events []status.Event) string {
	return printed(func(w io.Writer) { _ = status.WriteHistory(w, events) })
}

func printed(write func(io.Writer)) string {
	var text strings.Builder
	write(&text)
	return text.String()
}

func (s Source) argsOf(pluto int) libreswan.Args {
	args := s.PlutoArgs
	// In another PID namespace that number is some other process's.
	if running := libreswan.Args(proc.Args(pluto)); len(args) == 0 && running.Value(libreswan.OptRundir, "") == s.Dir.Private() {
		// Pluto reads a copy of its config.
		return running[1:].Without(libreswan.OptRundir).With(libreswan.OptConfig, strings.TrimPrefix(running.ConfigPath(), s.Dir.Config()))
	}
	if !args.Has(libreswan.OptConfig) {
		args = append([]string{"--config", libreswan.DefaultConfig}, args...)
	}
	return args
}

func (s Source) versions(ctx context.Context, install libreswan.Install, status status.Status, args libreswan.Args) string {
	installed := "none"
	if install.Pluto != "" {
		installed, _ = s.Reaper.Run(ctx, install.Pluto, "--version") // what it says of a failure will do
	}
	kernel, _ := bounded.Note.Read("/proc/version")
	system, _ := bounded.Note.Read("/etc/os-release")
	return fmt.Sprintf("time: %s\nthis pluto-supervisor: %s, %s, %s\nthe running one: %s\nthe running pluto: %s\npluto's arguments: %q\nthe installed pluto: %s\nkernel: %s\n%s",
		time.Now().Format(time.RFC3339), s.Version, runtime.Version(), runtime.GOARCH, status.Version, status.Pluto.Version, args, strings.TrimSpace(installed), kernel, system)
}

// addListings asks for the shortest first, since the others are not worth waiting for if that has no answer.
func (r *Report) addListings(ctx context.Context, install libreswan.Install, dir rundir.Dir) {
	patience := 3 * time.Second
	for _, listing := range []string{"briefstatus", "status", "trafficstatus", "shuntstatus", "listcerts"} {
		asking, cancel := context.WithTimeout(ctx, patience)
		text, err := install.Reaper.Run(asking, install.Whack, append(install.SocketArgs(dir.Gate()), "--"+listing)...)
		silent := asking.Err() != nil
		cancel()
		if silent {
			r.add("pluto's listings", "", fmt.Errorf("pluto has not answered --%s within %v", listing, patience))
			return
		}
		r.add("pluto/"+listing+".txt", text, err)
		if err != nil {
			return
		}
		patience = time.Minute
	}
}

func (r *Report) addEvidence(stored *evidence.Store) {
	log, err := stored.Log()
	r.add("log.txt", log, err)
	recoveries, err := stored.Recoveries()
	text, _ := json.MarshalIndent(append([]status.Recovery{}, recoveries...), "", "  ") // they have just been decoded
	r.add("recoveries.json", string(text)+"\n", err)
}

// endOfLog leaves out the debugging lines, which can hold keys.
func endOfLog(path string) (string, error) {
	const end = bounded.LogEnd
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return "", err
	}
	file, err := bounded.Open(path, os.O_RDONLY, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()
	data, err := io.ReadAll(io.NewSectionReader(file, max(0, info.Size()-end), end))
	text := string(data)
	if info.Size() > end { // the rest of a line can't be told for what it is
		_, text, _ = strings.Cut(text, "\n")
	}
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(text)), func(line string) bool { return whack.IsDebugging(strings.TrimLeft(line, "\x00")) })
	return whack.WithoutSecrets(strings.ReplaceAll(strings.Join(lines, ""), "\x00", "")), err
}

// addConfig leaves out a file that a wide pattern has in common with the secrets.
func (r *Report) addConfig(config, secrets *libreswan.Tree) {
	// Past a limit we may not know all the secrets, and a comment in the config may have one of them.
	if err := cmp.Or(config.Check(), secrets.Check()); err != nil {
		r.add("config", "", err)
		return
	}
	secretFiles := secrets.Files()
	for _, path := range config.Files() {
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
			continue
		}
		if slices.ContainsFunc(secretFiles, func(secret string) bool { return proc.SameFile(secret, path) }) {
			continue
		}
		text, err := bounded.Included.Read(path)
		r.add(filepath.Join("config", filepath.Clean("/"+path)), string(text), err)
	}
}

// filesWithinLimits lists the files that have something in them, as far as the tree's limits go.
func filesWithinLimits(tree *libreswan.Tree) (files []string) {
	for path, content := range tree.Contents() {
		if content == libreswan.Filled || content == libreswan.OnlyComments {
			files = append(files, path)
		}
	}
	return files
}
