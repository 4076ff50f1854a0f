package pluto

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file has a pluto of its own load a config, and throws that pluto away.
//
// It has a network namespace with no link but loopback, so it reaches no peer and none of the host's SAs and policies. And it has a mount
// namespace in which /bin/sh does nothing, so that no updown script runs. Addconn stays outside, and finds the host's routes and resolver
// as at a start.

// IdleShell is the name under which this program is to exit at once, with success.
const IdleShell = "sh"

// rehearsalLimit is far more than 10,000 connections take.
const rehearsalLimit = 5 * time.Minute

// A stage is that pluto and its surroundings.
type stage struct {
	workplace
	// args name a config that has only "config setup".
	args    libreswan.Args
	secrets *libreswan.Tree
	// obstacle is why there is no such pluto, if there is none.
	obstacle error

	loopback *xfrm.Loopback
	child    *proc.Child
	client   *whack.Client
}

// setStage starts the pluto, if this host lets it. Strike must follow.
func (in *installation) setStage(ctx context.Context, build *Build, w workplace, text *libreswan.Text) (*stage, error) {
	s := &stage{workplace: w}
	if w.install.Openswan {
		s.obstacle = errors.New("Openswan's pluto can't be rehearsed") //nolint:staticcheck // a name
		return s, nil
	}
	file, lines := filepath.Join(w.dir, "setup.conf"), text.SetupLines
	s.args = in.config.Args.With(libreswan.OptConfig, file)
	if !s.args.Has(libreswan.OptConfig) { // such a pluto ignores "config setup"
		s.args, lines = append(libreswan.Args{"--config", file}, s.args...), ""
	}
	if err := os.WriteFile(file, []byte(lines), 0o600); err != nil {
		return nil, err
	}
	setup, _ := w.install.ReadSetup(ctx, s.args, file) // a start too then goes by the arguments alone
	s.secrets = libreswan.SecretsTree(setup.Secrets)
	// A start would make an empty database in the same way.
	if !setup.HasNSS() {
		setup.NSSDir = filepath.Join(w.dir, "nss")
		s.args = append(s.args, "--nssdir", setup.NSSDir)
		if s.obstacle = w.install.EnsureNSS(ctx, setup); s.obstacle != nil {
			s.secrets = nil
			return s, nil //nolint:nilerr // an obstacle only leaves the config unrehearsed
		}
	}

	switch {
	case s.secrets.Check() != nil:
		s.obstacle = errors.New("pluto would hang on its secrets")
	case !build.Protocol.Calibrated():
		s.obstacle = errors.New("this build of Libreswan has the basic tier")
	default:
		s.obstacle = s.spawn(build.Protocol)
	}
	return s, nil
}

func (s *stage) spawn(protocol *whack.Protocol) error {
	self, selfErr := os.Executable()
	log, logErr := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err := errors.Join(selfErr, logErr); err != nil {
		return err
	}
	defer log.Close()
	var isolationErr error
	child, err := s.install.Reaper.Start(proc.Spec{
		Path: s.install.Pluto, Args: append([]string{s.install.Pluto}, s.args.ForTrial(s.dir)...), Env: proc.Environ(), Files: []*os.File{log, log},
		Prepare: func() error {
			isolationErr = s.isolate(self)
			return isolationErr
		},
	})
	if isolationErr != nil {
		return fmt.Errorf("a rehearsal needs namespaces of its own, and so CAP_SYS_ADMIN (%w)", isolationErr)
	}
	if err != nil {
		return err
	}
	child.ForbidCore()
	s.child = child
	s.client = &whack.Client{Protocol: protocol, Install: s.install, Socket: filepath.Join(s.dir, "pluto.ctl"), Running: child.Running}
	return nil
}

// isolate runs on the thread that forks pluto.
func (s *stage) isolate(idleShell string) error {
	if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	// Without this, the next mount would show on the host too.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	if err := unix.Mount(idleShell, "/bin/"+IdleShell, "", unix.MS_BIND, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	loopback, err := xfrm.OpenLoopback()
	if err == nil {
		s.loopback = loopback
	}
	return err
}

// strike may come more than once.
func (s *stage) strike() {
	if s.child != nil {
		s.child.Kill()
		s.child.Wait()
	}
	if s.loopback != nil {
		_ = s.loopback.Close() // the namespace goes in any case
	}
}

// rehearse adds to the review what only a pluto finds. Where there can be none, it finds what it can without.
func (s *stage) rehearse(ctx context.Context, review *Review) error {
	ctx, cancel := context.WithTimeoutCause(ctx, rehearsalLimit, fmt.Errorf("the rehearsal has not ended within %v", rehearsalLimit))
	defer cancel()
	if s.secrets != nil {
		for _, skipped := range append(garbledSecrets(s.secrets), s.secrets.Check()) {
			if skipped != nil {
				review.Faults = append(review.Faults, secretFault(skipped))
			}
		}
	}
	if s.obstacle == nil {
		s.obstacle = s.open(ctx, review)
	}
	if s.obstacle == nil {
		s.obstacle = s.load(ctx, review)
	}
	if s.obstacle == nil || ctx.Err() != nil {
		return context.Cause(ctx)
	}

	review.Unchecked = append(review.Unchecked, "the values that only pluto judges, the certificates, the secrets and the routes, because "+s.obstacle.Error())
	if s.secrets == nil || s.secrets.Check() != nil {
		return nil
	}
	s.strike()
	if err := s.install.Selftest(ctx, s.args, s.dir); err != nil && os.Geteuid() == 0 {
		const remedy = `correct what it names, in "config setup" or among its arguments`
		review.Faults = append(review.Faults, newFault(status.FaultStart, "", "pluto doesn't start: "+err.Error(), remedy))
	}
	return context.Cause(ctx)
}

// open waits until pluto is done with its own config, and has it read its secrets and take on the host's addresses.
// Those come last, since Libreswan 5 would hang on a long reply to its own addconn.
func (s *stage) open(ctx context.Context, review *Review) error {
	for began := time.Now(); ; {
		if loading, err := addconnRuns(ctx, s.client.Protocol, s.client, s.child.Pid); err == nil && !loading {
			break
		}
		if !s.child.Running() {
			return fmt.Errorf("the pluto of the rehearsal %v", s.child.Wait())
		}
		if !wait.Sleep(ctx, wait.PollPause(began)) {
			return ctx.Err()
		}
	}
	addresses, err := xfrm.Addresses()
	if err == nil {
		err = s.loopback.Assign(slices.Collect(maps.Keys(addresses)))
	}
	if err != nil {
		return fmt.Errorf("the rehearsal can't have the host's addresses: %w", err)
	}
	reply, err := s.ask(ctx, whack.Listen, "")
	for _, skipped := range skippedSecrets(reply) {
		review.Faults = append(review.Faults, secretFault(skipped))
	}
	return err
}

func (s *stage) ask(ctx context.Context, op whack.Op, name string) (whack.Reply, error) {
	return s.client.Submit(ctx, s.client.Protocol.Request(op, name, ""))
}

// load gives pluto the connections, and tries the routes that may be in each other's way.
func (s *stage) load(ctx context.Context, review *Review) error {
	text := review.Config.Text()
	rejected, err := review.Definitions.Load(ctx, s.client)
	for _, name := range review.Definitions.Names {
		section := whack.Section(name)
		if words := rejected[section]; words != "" && err == nil {
			review.reject(section, words)
		} else if words == whack.NoReason && !s.child.Running() {
			review.reject(section, fmt.Sprint("pluto ", s.child.Wait(), " over it"))
			break
		}
	}
	// Pluto reads the files of policy groups only when it listens.
	if err == nil && slices.ContainsFunc(review.Definitions.Names, func(name string) bool { return text.Of(name).IsGroup() }) {
		_, err = s.ask(ctx, whack.Listen, "")
	}
	var listing whack.Listing
	if err == nil {
		listing, err = s.client.List(ctx, whack.Status)
	}
	if err == nil {
		review.Rehearsed = whack.LoadedIn(listing)
		err = s.route(ctx, review)
	}
	if err != nil {
		return fmt.Errorf("the pluto of the rehearsal has ended: %w", err)
	}
	return nil
}

// route asks only for the routes to a subnet that several connections have. No others can clash.
func (s *stage) route(ctx context.Context, review *Review) error {
	text, rivals := review.Config.Text(), rivalsIn(review.Rehearsed, review.Autos)
	tried := map[string]bool{}
	for _, c := range review.Rehearsed.Connections {
		if rivals[c.Name] == "" {
			continue
		}
		if text.Of(whack.Section(c.Name)).AvoidsTheShell() {
			review.Unchecked = append(review.Unchecked, fmt.Sprintf("the route of %q, because its updown script would run", c.Name))
			continue
		}
		if _, err := s.ask(ctx, whack.Route, c.Name); err != nil {
			return err
		}
		tried[c.Name] = true
	}
	if len(tried) == 0 {
		return nil
	}
	listing, err := s.client.List(ctx, whack.Status)
	for _, c := range listing.Connections {
		if tried[c.Name] && !c.Routed {
			message := fmt.Sprintf("it and %q have the same subnets, and pluto can route only one of them", rivals[c.Name])
			const remedy = "give one of them other subnets, or auto=add if it is a standby"
			review.Faults = append(review.Faults, sectionFault(status.FaultRoute, text, whack.Section(c.Name), message, remedy))
		}
	}
	return err
}

// rivalsIn has each connection that a start routes to a subnet of another such, with the name of one of those.
func rivalsIn(conns *whack.Loaded, autos map[string]libreswan.Auto) map[string]string {
	rivals, first := map[string]string{}, map[netip.Prefix]string{}
	for _, c := range conns.Connections {
		if autos[whack.Section(c.Name)] != libreswan.AutoRoute || c.Unoriented || c.Template() || c.Group {
			continue
		}
		for _, selector := range c.Selectors() {
			other := cmp.Or(first[selector.Dst], c.Name)
			if first[selector.Dst] = other; other != c.Name {
				rivals[c.Name], rivals[other] = other, cmp.Or(rivals[other], c.Name)
			}
		}
	}
	return rivals
}
