// Package pluto is Libreswan behind two interfaces: the Installation, and each Process that is started from it.
// It has the preflight, the spawn, the way past pluto's flush, the log and the probe. Package plutotest has a model of both.
package pluto

import (
	"context"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
)

// A Build is one installed Libreswan, as we have measured it. It is all that the rest of the supervisor knows of versions.
type Build struct {
	Version libreswan.Version
	Quirks  libreswan.Quirks
	// Protocol is a whack.Relay if calibration has failed.
	Protocol *whack.Protocol

	release libreswan.Release
	stamp   string
	// calibrationErr is why the protocol is a relay, and whackErr is set if even that is of no use.
	calibrationErr, whackErr error
}

// Doubts say how much of the preflight must be done again. After a crash with nothing changed, it forks nothing.
type Doubts struct {
	// MayBeRefused is set for the first start, and after one that Libreswan has refused.
	MayBeRefused bool
	// AfterFailure is set if the last pluto never became ready, and Reload if an operator has asked for the restart.
	AfterFailure, Reload bool
}

// A Setup is what the next pluto will run with.
type Setup struct {
	// Config is the path of the main file, and Applied what pluto gets as the text of that and the others.
	Config  string
	Applied *libreswan.Config
	// Policies is the directory with the files of policy groups.
	Policies string
	NSSDir   string
	// Autos has the sections which pluto loads by itself.
	Autos    map[string]libreswan.Auto
	Preserve Preserve
}

// A ConfigError is Libreswan's refusal of a config.
type ConfigError struct{ Err error }

func (e ConfigError) Error() string { return e.Err.Error() }

// An Installation is Libreswan's programs and files. Measure, Prepare and Start are the steps of a start, and
// they, Mended and Leave are for one goroutine at a time. Any goroutine may call the others.
type Installation interface {
	// Measure clears pluto's private directory, and learns the build. It may return one along with an error.
	Measure(ctx context.Context, doubts Doubts) (*Build, error)
	// Prepare does what the stock start-up does before pluto, but for its flush. An error is Libreswan's refusal to start.
	// It is a ConfigError if another config may do.
	Prepare(ctx context.Context, build *Build, config *libreswan.Config, doubts Doubts) (Setup, error)
	// Start forks pluto. All that attends the process ends with ctx, but only Kill ends the process.
	Start(ctx context.Context, build *Build, launch Launch) (Process, error)
	// Mended is closed once the programs, the config or the secrets differ from those of the last refused start, unless ctx ends first.
	Mended(ctx context.Context) <-chan struct{}
	// Leave undoes what Prepare has done to the host.
	Leave(ctx context.Context) error

	// Check fails if a start on that config would be refused. If there is a working pluto to lose, it also fails if the next one would not run.
	Check(ctx context.Context, config *libreswan.Config, hasPlutoToLose bool) error
	// Successor is the installed build, if that has replaced the running one, and otherwise nil.
	Successor(ctx context.Context, running *Build) *Build
	// AwaitUpgrade returns true once the programs are no longer the running build's.
	AwaitUpgrade(ctx context.Context, running *Build) bool

	// Files is pluto's config as the disk has it, once no process is writing that. With ErrBeingWritten it may return it all the same.
	Files(ctx context.Context) (*libreswan.Config, error)
	// Peek is Files for any config, and doesn't wait.
	Peek(build *Build, path string) (*libreswan.Config, error)
	// Stamp is that of pluto's config and the files of its policy groups. AwaitEdit returns it once it differs from known and they are whole.
	Stamp() string
	AwaitEdit(ctx context.Context, known string) (stamp string, ok bool)

	// Review has Libreswan judge the files of a config. It touches no pluto and nothing in the kernel.
	// An error says nothing about the config.
	Review(ctx context.Context, config *libreswan.Config, depth Depth) (Review, error)
	// Define has addconn read sections of a config, as far as it can, and returns what it says too.
	Define(ctx context.Context, build *Build, config *libreswan.Config, sections []string) (_ Definitions, said string)
	// Encode returns what whack would send for a command, which may be in the spelling of another version.
	Encode(ctx context.Context, build *Build, args libreswan.Args) (whack.Request, error)
}

// A Treatment is how much pluto gets of what its config says about a connection. Each gives it less than the one before.
type Treatment int

// The treatments.
const (
	AsConfigured Treatment = iota
	// HoldStart keeps auto= from initiating, and OnlyLoad from routing too.
	HoldStart
	OnlyLoad
	Withhold
)

// A Launch is what Start needs.
type Launch struct {
	// Treatments are by the name of a section or a connection. All get at least Others.
	// They rest on a tap that may come too late for some requests, and on calibration.
	Treatments map[string]Treatment
	Others     Treatment
	Log        LogListener
}

// Treatment is that of one name.
func (l Launch) Treatment(name string) Treatment { return max(l.Treatments[name], l.Others) }

// A LogListener hears what pluto's log tells and its listings don't. It must not block.
type LogListener interface {
	// Established says that a Child SA is up.
	Established(e whack.Established)
	// Installing names the connection whose first Child SA pluto is installing as the initiator, or none.
	Installing(name string)
	// GivenUp says that pluto has given up on the answer to a connection's IKE_AUTH request.
	GivenUp(name string)
	// Failed says why a connection doesn't work.
	Failed(f whack.Failure)
	// Debugging reports whether a client has turned on pluto's debugging.
	Debugging() bool
}

// A Process is one pluto, from its fork to its end.
type Process interface {
	Pid() int
	// Pluto is its control socket, and Heard is when it last said anything there.
	Pluto() whack.Pluto
	Heard() time.Time
	// Look tells what the process is doing. It is for the probe alone.
	Look() (Sign, error)

	// AwaitAnswer returns true once pluto's event loop runs.
	AwaitAnswer(ctx context.Context) bool
	// AwaitConfig waits until pluto has loaded its config, and calls progress while that gets on.
	// It returns the requests, by section, whose start was held back.
	AwaitConfig(ctx context.Context, progress func()) (held map[string]whack.Request, err error)
	// BeforeLoad and AfterLoad go around the loading of connections that addconn has defined.
	BeforeLoad()
	AfterLoad()
	Secrets() Secrets

	// Shutdown sends that request, and returns pluto's answer once pluto has ended. It fails at once if pluto did not get the request.
	Shutdown(ctx context.Context, request whack.Request) (whack.Reply, error)
	Kill()
	Done() <-chan struct{}
	// Ending waits until the process has ended, and says how.
	Ending() Ending
	// Release frees what was held for the process, once nobody talks to it any more.
	Release()
}

// Secrets are one pluto's secrets files. But for AwaitChange, they are for whoever has the gate's turn.
type Secrets interface {
	// AwaitChange returns true once they differ from what pluto has, and are whole.
	AwaitChange(ctx context.Context) bool
	// Reread has pluto read them, if they are still whole and Check passes. It fails if pluto can't be reached.
	Reread(ctx context.Context) error
	// Check fails if pluto would lose keys, or hang, by reading them now. A cause that won't pass by itself shows as a problem.
	Check() error
	// NoteReply takes the reply to a request of ours, after a Check, that may have made pluto read them. It shows and returns what pluto has skipped.
	NoteReply(reply whack.Reply) (skipped []error)
	// NoteClientsReply is that for a client's request, which means the files as they are.
	NoteClientsReply(reply whack.Reply)
}

// An Ending is how a pluto has ended.
type Ending struct {
	Exit proc.Exit
	// Fatal is the line in which pluto gave its reason, if it did. LastWords is that line, or else its last ones.
	Fatal, LastWords string
	// Requests and Log are the last of each.
	Requests, Log []string
}

// Preserve is how SAs get past the flush at the start of Libreswan 5's pluto.
type Preserve string

// The ways. A pluto that doesn't flush makes any of them PreserveUnneeded.
const (
	PreserveAuto     Preserve = "auto"
	PreserveVeto     Preserve = "veto"
	PreserveRestore  Preserve = "restore"
	PreserveOff      Preserve = "off"
	PreserveUnneeded Preserve = "unneeded"
)
