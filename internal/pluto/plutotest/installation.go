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

var errBroken = errors.New("cannot load config")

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
	// accepted is the stamp of the config that pluto last had all of. The world's lock covers it.
	accepted *string
}

// Install gives a supervisor the world's Libreswan, which speaks the protocol of its version's recording. Once gone is true, it starts no pluto any more.
// That is asked with the world's lock.
func (w *World) Install(gone func() bool) pluto.Installation {
	recorded := whacktest.Version(w.Version)
	return installation{w, recorded, &pluto.Build{Version: w.Version, Quirks: w.Version.Quirks(), Protocol: recorded.Protocol}, gone, new(string)}
}

func (in installation) Measure(context.Context, pluto.Doubts) (*pluto.Build, error) {
	return in.build, nil
}

func (in installation) Prepare(ctx context.Context, _ *pluto.Build, _ pluto.Doubts) (pluto.Setup, error) {
	review, err := in.Review(ctx)
	if err == nil {
		in.Accept(review)
	}
	return pluto.Setup{Config: ConfigPath, Autos: review.Autos, Text: review.Text, Preserve: pluto.PreserveVeto}, err
}

func (in installation) Review(ctx context.Context) (pluto.Review, error) {
	if err := in.Check(ctx, false); err != nil {
		return pluto.Review{}, err
	}
	review := pluto.Review{Config: ConfigPath, Text: in.Text(), Autos: map[string]libreswan.Auto{}}
	in.world.Lock()
	defer in.world.Unlock()
	for name, definition := range in.world.Config {
		review.Autos[name] = definition.Auto
	}
	return review, nil
}

func (in installation) stamp() string {
	in.world.Lock()
	defer in.world.Unlock()
	return fmt.Sprint(in.world.Edits, in.world.Broken)
}

func (in installation) Text() *libreswan.Text {
	text := &libreswan.Text{Stamp: in.stamp(), Sections: map[string]libreswan.Settings{}}
	in.world.Lock()
	defer in.world.Unlock()
	text.Setup = libreswan.Settings(in.world.Setup)
	for name, definition := range in.world.Config {
		text.Sections[name] = libreswan.Settings(fmt.Sprintf("definition=%v\n", definition))
	}
	return text
}

func (in installation) AwaitEdit(ctx context.Context, known string) (stamp string, ok bool) {
	for wait.Sleep(ctx, time.Second/2) {
		if stamp := in.stamp(); stamp != known {
			return stamp, true
		}
	}
	return "", false
}

func (in installation) Accept(review pluto.Review) {
	in.world.Lock()
	defer in.world.Unlock()
	*in.accepted = review.Text.Stamp
}

func (in installation) Accepted() string {
	in.world.Lock()
	defer in.world.Unlock()
	return *in.accepted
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
	return startProcess(in.world, in.build.Protocol, launch), nil
}

func (in installation) Mended(ctx context.Context) <-chan struct{} {
	mended := make(chan struct{})
	if in.Check(ctx, false) == nil {
		return mended
	}
	go func() {
		for wait.Sleep(ctx, time.Second) {
			if in.Check(ctx, false) == nil {
				close(mended)
				return
			}
		}
	}()
	return mended
}

func (in installation) Check(context.Context, bool) error {
	in.world.Lock()
	defer in.world.Unlock()
	if in.world.Broken {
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

func (in installation) Sections(ctx context.Context, config string) (map[string]bool, error) {
	if config != ConfigPath {
		return nil, pluto.ErrNoConfig
	}
	err := in.Check(ctx, false)
	in.world.Lock()
	defer in.world.Unlock()
	sections := map[string]bool{}
	for name := range in.world.Config {
		sections[name] = true
	}
	return sections, err
}

func (in installation) ReadSections(_ context.Context, _ *pluto.Build, config string, names []string) (requests [][]byte, said string) {
	in.world.Lock()
	defer in.world.Unlock()
	for _, name := range names {
		if definition, there := in.world.Config[name]; there && config == ConfigPath && !in.world.Broken {
			requests = append(requests, Defining(in.recorded.Addconn(name, libreswan.AutoAdd)[0], in.world.Resolve(definition)))
		}
	}
	return requests, ""
}
