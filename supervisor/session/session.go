// Package session attends one pluto: it gathers the facts, runs the planner, carries out its actions, and follows what clients ask.
//
// Invariants:
//   - Until Load has returned, the session has pluto to itself. From then on all that it knows belongs to whoever has the gate's turn.
//   - It does nothing unasked but for the planner's actions, and a reread of secrets that have changed.
//   - A reload has pluto to itself for one turn.
//
// Clients' settings are replayed once pluto listens, so the IKE socket options reach only the sockets that it opens later. Debugging that is
// set on a loaded connection is not kept, and neither is --ike-socket-errqueue from 5.3 on, or a --remote-host that is a name.
package session

import (
	"context"
	"net/netip"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/nss"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/report"
)

// Config is what all of a supervisor's sessions need.
type Config struct {
	Log          hclog.Logger
	Store        state.Store
	Board        *health.Board
	Report       *report.Reporter
	Installation pluto.Installation
	Inbox        *Inbox
	// Exclusive runs a function while no client's request is with pluto.
	Exclusive func(context.Context, func() error) error
	// Progress tells those who wait for pluto that its start is getting on.
	Progress func()
	// Addresses reads the host's addresses, with their devices. It is nil if we are not to act on them.
	Addresses func() (map[netip.Addr]string, error)
	// DefaultSource is the address that the host's default route sends from, if it has one.
	DefaultSource func(ipv6 bool) netip.Addr
	// AddedRoutes lists the destinations of the routes that programs have added. It is nil for a host that has none.
	AddedRoutes func() ([]netip.Prefix, error)
	// Certificates reads an NSS database. It is nil for a host that has none.
	Certificates func(ctx context.Context, dir string) ([]nss.Item, error)

	Repair, WatchSecrets bool
	// RequestTimeout limits a run of whack.
	RequestTimeout time.Duration
}

// A Start is one pluto that answers, and how it came about.
type Start struct {
	Build   *pluto.Build
	Setup   pluto.Setup
	Purpose Purpose
	Process pluto.Process
	// AfterFailure is set if the last pluto never became ready.
	AfterFailure bool
	// Restart ends this pluto, for a reason that no request can cure. LastRestart is when a session last did so as a repair.
	Restart     func(cause status.Cause, reason string)
	LastRestart time.Time
}

// A Session is the gate's for as long as its pluto is ready.
type Session struct {
	config   Config
	start    Start
	pluto    whack.Pluto
	protocol *whack.Protocol
	planner  *converge.Planner
	pacer    pacer
	courtesy courtesy
	lookups  *lookups
	// nssDir is the Setup's, for goroutines that don't have the gate's turn.
	nssDir       string
	certificates certificates

	// facts are the latest. Their list of connections is outdated while loadedStale is set.
	facts       converge.Facts
	loadedStale bool
	// listenedSincePoll is set if a client has told pluto to listen.
	listenedSincePoll bool
	// toldSincePlan is set if a client has changed the intent since the last plan.
	toldSincePlan bool
	settings      settings
	// replayed has pluto's answer for each connection that a client has yet to declare again.
	replayed map[string]whack.Reply
	// refusals has what pluto said to requests of its recovery that are not repeated.
	refusals map[string]error
	// reread has the last definition that we have read from the config and sent, for each section.
	reread map[string]reading
	// identities has the peers of the Child SAs, by serial number, as pluto last listed them.
	identities map[int]whack.Identity
	// suspect is the connection that pluto is loading or routing for us.
	suspect string
	// probationEnds is when a pluto that still lives begins to clear connections of their strikes, and zero once it has.
	probationEnds time.Time
}

// New makes the session of a pluto that has just started.
func New(config Config, start Start) *Session {
	protocol := start.Build.Protocol
	options := converge.Options{
		Quirks: start.Build.Quirks, Build: protocol.Build, Config: start.Setup.Config, LastRestart: start.LastRestart,
		WedgePatience: wedgePatience(), Repair: config.Repair,
	}
	return &Session{
		config: config, start: start, pluto: start.Process.Pluto(), protocol: protocol, planner: converge.New(options),
		pacer: pacer{added: config.Inbox.saAdded}, replayed: map[string]whack.Reply{}, refusals: map[string]error{}, reread: map[string]reading{},
		lookups: &lookups{moved: config.Inbox.poll, more: wait.NewNudge()},
		nssDir:  start.Setup.NSSDir, certificates: certificates{changed: wait.NewNudge()},
		// Pluto has only just been forked, and has yet to read these.
		facts: converge.Facts{Groups: converge.Groups{Files: start.Setup.GroupFiles()}, Contacting: map[string]bool{}},
	}
}

// Pluto implements gate.Session.
func (s *Session) Pluto() whack.Pluto { return clientsPluto{s.pluto, s.start.Process.Secrets()} }

// Protocol implements gate.Session.
func (s *Session) Protocol() *whack.Protocol { return s.protocol }

// autos is what the config asks for, as far as that counts as intent.
func (s *Session) autos() map[string]libreswan.Auto {
	if !s.protocol.Calibrated() {
		return nil // clients' requests pass unread, so we would never learn that one has overruled the config
	}
	return s.start.Setup.Autos
}

// plan runs the planner on the present intent and the latest facts.
func (s *Session) plan() converge.Plan {
	ledger := s.config.Store.Ledger
	intent := converge.Intent{Entries: ledger.Entries(), Deaf: ledger.Globals().Deaf, Unread: !s.protocol.Calibrated()}
	s.toldSincePlan = false
	s.facts.Kept = s.config.Store.Keeper.Kept()
	s.facts.Lookups = s.lookups.answers()
	plan := s.planner.Plan(intent, s.facts, time.Now())
	s.lookups.want(plan.Lookups)
	return plan
}
