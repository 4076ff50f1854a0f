// Package status has the plain types that every part of the supervisor reports in, and says how they read to a person.
package status

import (
	"strconv"
	"time"
	"unicode/utf8"
)

// State is where the supervisor is in its lifecycle.
type State string

// The states.
const (
	Starting   State = "starting"
	Running    State = "running"
	Recovering State = "recovering"
	Backoff    State = "backoff"
	Stopping   State = "stopping"
)

// States lists them.
var States = []State{Starting, Running, Recovering, Backoff, Stopping}

// ConnectionState is how far a connection has come.
type ConnectionState string

// The states of a connection.
const (
	Loaded      ConnectionState = "loaded"
	Routed      ConnectionState = "routed"
	Negotiating ConnectionState = "negotiating"
	Bridged     ConnectionState = "bridged"
	Up          ConnectionState = "up"
	Stuck       ConnectionState = "stuck"
	Fenced      ConnectionState = "fenced"
	Suspended   ConnectionState = "suspended"
)

// ConnectionStates lists them.
var ConnectionStates = []ConnectionState{Loaded, Routed, Negotiating, Bridged, Up, Stuck, Fenced, Suspended}

// An Action is something that the supervisor does to a running pluto, to bring a connection to what is asked of it.
type Action string

// The actions.
const (
	ActionDelete      Action = "delete"
	ActionLoad        Action = "load"
	ActionListen      Action = "listen"
	ActionDown        Action = "down"
	ActionUnroute     Action = "unroute"
	ActionRoute       Action = "route"
	ActionInitiate    Action = "initiate"
	ActionRekey       Action = "rekey"
	ActionDemote      Action = "demote"
	ActionRenegotiate Action = "renegotiate"
	ActionContact     Action = "initial_contact"
	ActionRestart     Action = "restart"
)

// Actions lists them.
var Actions = []Action{
	ActionDelete, ActionLoad, ActionListen, ActionDown, ActionUnroute, ActionRoute, ActionInitiate, ActionRekey, ActionDemote, ActionRenegotiate,
	ActionContact, ActionRestart,
}

// A Cause is why a pluto was replaced.
type Cause string

// The causes. CauseTakeover is the supervisor's own start over kept tunnels, and is no restart.
const (
	CauseCrash    Cause = "crash"
	CauseExit     Cause = "exit"
	CauseHang     Cause = "hang"
	CauseStuck    Cause = "stuck"
	CauseOperator Cause = "operator"
	CauseTakeover Cause = "takeover"
	// CauseCertificate is a renewal of the files in --cert-dir.
	CauseCertificate Cause = "certificate"
	// CauseReload is an edit that a running pluto can't take, and CauseReloadFailed one that it has taken only a part of.
	CauseReload       Cause = "reload"
	CauseReloadFailed Cause = "reload_failed"
	// CausePeerMoved is a name's new address, for a connection that would lose its routes by being defined anew.
	CausePeerMoved Cause = "peer_moved"
)

// RestartCauses lists all but CauseTakeover.
var RestartCauses = []Cause{CauseCrash, CauseExit, CauseHang, CauseStuck, CauseOperator, CauseCertificate, CauseReload, CauseReloadFailed, CausePeerMoved}

// Planned reports whether there was nothing wrong with the pluto that was replaced.
func (c Cause) Planned() bool {
	return c == CauseOperator || c == CauseCertificate || c == CauseReload || c == CausePeerMoved
}

// Status is all that the supervisor tells about itself. Its JSON is an interface: fields may be added, never changed.
type Status struct {
	State     State   `json:"state"`
	Version   string  `json:"version"`
	Live      Verdict `json:"live"`
	Ready     Verdict `json:"ready"`
	Converged Verdict `json:"converged"`
	Restarts  int     `json:"restarts"`
	Pluto     Pluto   `json:"pluto"`
	// Preserve is how SAs get past pluto's start: veto, restore, off, or unneeded.
	Preserve    string       `json:"preserve"`
	BridgedSAs  int          `json:"bridged_sas"`
	Connections []Connection `json:"connections"`
	// Clients are the peers of templates.
	Clients      []Client      `json:"clients"`
	Pools        []Pool        `json:"pools"`
	Certificates []Certificate `json:"certificates"`
	Unclaimed    []Unclaimed   `json:"unclaimed"`
	// Closed is what edits of the config have left closed with no connection behind it. It doesn't count against Converged.
	Closed     []Leftover `json:"closed"`
	Drift      []Drift    `json:"drift"`
	Problems   []Problem  `json:"problems"`
	Recoveries []Recovery `json:"recoveries"`
	// ReloadingSince is set while a reload is under way, its wait included.
	ReloadingSince time.Time `json:"reloading_since,omitzero"`
	// Unit is set if the supervisor runs as systemd's ipsec.service.
	Unit string `json:"unit,omitempty"`
}

// A Verdict is the answer to a probe, with the reason if it is no.
type Verdict struct {
	OK     bool   `json:"ok"`
	Reason string `json:"reason,omitempty"`
}

// Pluto is the current process. Pid is zero while there is none.
type Pluto struct {
	Pid     int    `json:"pid"`
	Version string `json:"version"`
	// Error is why it can't start, in Libreswan's own words.
	Error string `json:"error,omitempty"`
}

// Unclaimed is an inherited tunnel, trap or shunt that waits for someone to declare its connection.
type Unclaimed struct {
	Selector string `json:"selector"`
	Peer     string `json:"peer,omitempty"`
	Bridged  bool   `json:"bridged"`
}

// Drift is an SA or policy that pluto believes in and the kernel lacks.
type Drift struct {
	Connection string `json:"connection"`
	Kind       string `json:"kind"`
	Missing    string `json:"missing"`
}

// A Problem is a mechanism that doesn't work as it should. Its code is stable.
type Problem struct {
	Code    ProblemCode `json:"code"`
	Message string      `json:"message"`
}

// A ProblemCode names a kind of problem.
type ProblemCode string

// The problems.
const (
	ProblemCalibration  ProblemCode = "calibration"
	ProblemPreserve     ProblemCode = "preserve"
	ProblemRestore      ProblemCode = "restore"
	ProblemPreflight    ProblemCode = "preflight"
	ProblemKernel       ProblemCode = "kernel"
	ProblemDamaged      ProblemCode = "state_damaged"
	ProblemUnwritable   ProblemCode = "state_unwritable"
	ProblemUpgrade      ProblemCode = "upgrade_pending"
	ProblemCapabilities ProblemCode = "capabilities"
	ProblemCrashLoop    ProblemCode = "crash_loop"
	ProblemAddress      ProblemCode = "address_pending"
	ProblemResources    ProblemCode = "resources"
	ProblemReplay       ProblemCode = "replay"
	ProblemRunDirectory ProblemCode = "run_directory"
	ProblemListing      ProblemCode = "listing"
	ProblemConfig       ProblemCode = "config_pending"
	ProblemCertificate  ProblemCode = "certificate"
	ProblemSecrets      ProblemCode = "secrets"
	ProblemStateDir     ProblemCode = "state_dir"
	ProblemWatcher      ProblemCode = "watcher"
	ProblemExpiry       ProblemCode = "certificate_expiry"
	ProblemReplaced     ProblemCode = "certificate_pending"
)

// ProblemCodes lists them.
var ProblemCodes = []ProblemCode{
	ProblemCalibration, ProblemPreserve, ProblemRestore, ProblemPreflight, ProblemKernel, ProblemDamaged, ProblemUnwritable, ProblemUpgrade,
	ProblemCapabilities, ProblemCrashLoop, ProblemAddress, ProblemResources, ProblemReplay, ProblemRunDirectory, ProblemListing, ProblemConfig,
	ProblemCertificate, ProblemSecrets, ProblemStateDir, ProblemWatcher, ProblemExpiry, ProblemReplaced,
}

// A Recovery is one replacement of pluto. The seconds count from its time, and are absent until they are known.
type Recovery struct {
	Time             time.Time `json:"time"`
	Cause            Cause     `json:"cause"`
	Detail           string    `json:"detail"`
	ReadySeconds     float64   `json:"ready_seconds,omitempty"`
	ConvergedSeconds float64   `json:"converged_seconds,omitempty"`
	Evidence         *Evidence `json:"evidence,omitempty"`
}

// Evidence is what a pluto was doing when it ended. It holds no key.
type Evidence struct {
	ProcessState string   `json:"process_state,omitempty"`
	Wchan        string   `json:"wchan,omitempty"`
	Children     []string `json:"children,omitempty"`
	Requests     []string `json:"requests"`
	Log          []string `json:"log"`
}

// Text keeps apart names that JSON and Prometheus, which take only UTF-8, would mangle.
func Text(name string) string {
	if utf8.ValidString(name) {
		return name
	}
	return strconv.Quote(name)
}

// Texts is Text for each.
func Texts(names []string) (texts []string) {
	for _, name := range names {
		texts = append(texts, Text(name))
	}
	return texts
}

// BasicTier says what a pluto gets whose requests we can't read.
const BasicTier = "this pluto gets the basic tier: connections declared at run time don't outlive it, and nothing is repaired while it runs"
