package plutotest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

// ConfigPath is the name of the world's config file. No other file can be read.
const ConfigPath = "/etc/ipsec.conf"

var (
	errTypo   = errors.New("cannot load config")
	errBroken = errors.New("cannot open the NSS database")
)

// Defining makes an add of whacktest's load that definition.
func Defining(add []byte, definition Definition) []byte {
	text, _ := json.Marshal(definition) // it has nothing that can't be encoded
	return whacktest.WithText(add, text)
}

type installation struct {
	world    *World
	recorded *whacktest.Build
	build    *pluto.Build
	// gone reports whether the supervisor that has this installation has been killed.
	gone func() bool
	// prepared is the config that the next pluto reads. The world's lock covers it.
	prepared *map[string]Definition
}

// Install gives a supervisor the world's Libreswan, which speaks the protocol of its version's recording. Once gone is true, it starts no pluto any more.
// That is asked with the world's lock.
func (w *World) Install(gone func() bool) pluto.Installation {
	recorded := whacktest.Version(w.Version)
	return installation{w, recorded, &pluto.Build{Version: w.Version, Quirks: w.Version.Quirks(), Protocol: recorded.Protocol}, gone, new(map[string]Definition)}
}

func (in installation) Measure(context.Context, pluto.Doubts) (*pluto.Build, error) {
	return in.build, nil
}

func (in installation) Prepare(ctx context.Context, _ *pluto.Build, config *libreswan.Config, _ pluto.Doubts) (pluto.Setup, error) {
	setup := pluto.Setup{Config: ConfigPath, Applied: config, Autos: autosIn(config), Preserve: pluto.PreserveVeto}
	err := in.Check(ctx, config, false)
	in.world.Lock()
	defer in.world.Unlock()
	*in.prepared = definitionsIn(config.FilesAlone())
	return setup, err
}

func (in installation) Stamp() string {
	in.world.Lock()
	defer in.world.Unlock()
	return fmt.Sprint(in.world.Edits)
}

func (in installation) AwaitEdit(ctx context.Context, known string) (stamp string, ok bool) {
	for wait.Sleep(ctx, time.Second/2) {
		if stamp := in.Stamp(); stamp != known {
			return stamp, true
		}
	}
	return "", false
}

func (in installation) Start(_ context.Context, _ *pluto.Build, launch pluto.Launch) (pluto.Process, error) {
	in.world.Lock()
	defer in.world.Unlock()
	if in.gone() {
		return nil, errors.New("the supervisor has been killed")
	}
	if in.world.Daemon.Alive() {
		panic("a second pluto was started beside the first")
	}
	return startProcess(in.world, in.build.Protocol, *in.prepared, launch), nil
}

func (in installation) isBroken() bool {
	in.world.Lock()
	defer in.world.Unlock()
	return in.world.Broken
}

func (in installation) Mended(ctx context.Context) <-chan struct{} {
	mended, stamp, wasBroken := make(chan struct{}), in.Stamp(), in.isBroken()
	go func() {
		for wait.Sleep(ctx, time.Second) {
			if in.Stamp() != stamp || wasBroken && !in.isBroken() {
				close(mended)
				return
			}
		}
	}()
	return mended
}

func (in installation) Check(_ context.Context, config *libreswan.Config, _ bool) error {
	switch {
	case hasTypo(config):
		return pluto.ConfigError{Err: errTypo}
	case in.isBroken():
		return errBroken
	}
	return nil
}

// The model prepares nothing on its host, and is never upgraded.

func (installation) Leave(context.Context) error                          { return nil }
func (installation) Successor(context.Context, *pluto.Build) *pluto.Build { return nil }
func (installation) AwaitUpgrade(context.Context, *pluto.Build) bool      { return false }

func (installation) Encode(context.Context, *pluto.Build, libreswan.Args) (whack.Request, error) {
	return whack.Request{}, errors.New("the model has but one build")
}
