// Package supervisor is the lifecycle: it starts pluto, recovers from its end, and stops.
//
// Invariants:
//   - One goroutine, the loop, decides when a pluto starts and ends. There is never more than one.
//   - All that talks to one pluto belongs to its attempt, and has ended before the kernel is bridged for the next.
//   - The gate's mode and the status follow from the lifecycle's phase.
//   - To keep the tunnels, pluto is only ever killed. SIGTERM would make it tear them down.
//   - A mechanism that fails becomes a problem in the status, and pluto runs without it.
//
// Beside the loop, an attempt and its probe own one pluto's process, and its session and the gate's clients take turns with that pluto.
// The reloader, the reporter and the keeper's two goroutines last as long as the supervisor. Watchers own nothing, and leave their news
// in the session's Inbox. The ledger, the keeper, the reporter and the board have a lock each, and any goroutine may call them.
//
// A connection of the config that kills pluto while pluto loads it can't be set aside, since nothing tells which one that was.
package supervisor

import (
	"os"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/state/evidence"
)

// OnStop is what SIGTERM and SIGINT do to the tunnels.
type OnStop string

// The choices. OnStopSystemd tears down for an operator's stop and the host's shutdown, and keeps for whatever else systemd is doing.
const (
	OnStopKeep     OnStop = "keep"
	OnStopTeardown OnStop = "teardown"
	OnStopSystemd  OnStop = "systemd"
)

// Config is what Run needs.
type Config struct {
	Version   string
	Log       hclog.Logger
	Install   libreswan.Install
	Dir       rundir.Dir
	PlutoArgs libreswan.Args
	// Listen is a TCP address for the read-only routes, or empty.
	Listen   string
	OnStop   OnStop
	Preserve pluto.Preserve

	ProbeInterval, ProbeTimeout  time.Duration
	RequestTimeout, QueueTimeout time.Duration
	ClaimTimeout, KeepFor        time.Duration
	WatchSecrets, WatchAddresses bool
	// WatchConfig reloads the config when its files have changed.
	WatchConfig bool
	// StateDir is where the guards outlast a reboot, or empty.
	StateDir string
	// OpenOnRemove opens what an edit of the config leaves without a connection, which otherwise stays closed.
	OpenOnRemove bool
	// CertDir has the certificate, key and CAs that pluto is to use, in PEM, or is empty.
	CertDir string
	// Keepalives go through idle bridges.
	Keepalives bool
	// Repair allows what is done to a running pluto outside a recovery.
	Repair bool

	// Evidence gets a copy of the log from whoever has made that.
	Evidence *evidence.Store
	// Inherited are the sockets from systemd's descriptor store.
	Inherited []*os.File
	// Started, if set, is called when pluto is first ready. A first start that fails then ends Run, as it would end pluto.
	Started func()
}

// A StartError is Libreswan's own refusal to start.
type StartError struct {
	// Code is the exit code that pluto has, or would have.
	Code    int
	Message string
}

func (e *StartError) Error() string { return e.Message }
