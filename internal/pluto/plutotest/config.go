package plutotest

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

// This file is the world's config as text, and what the model's Libreswan makes of such text.

const (
	definitionKey = "definition="
	typo          = "typo\n"
)

// files must be called with the lock.
func (w *World) files() *libreswan.Config {
	var text strings.Builder
	fmt.Fprintf(&text, "config setup\n\t%s\n", w.Setup)
	for _, name := range slices.Sorted(maps.Keys(w.Config)) {
		definition, _ := json.Marshal(w.Config[name]) // it has nothing that can't be encoded
		fmt.Fprintf(&text, "conn %s\n\t%s%x\n\tauto=%s\n", name, definitionKey, definition, w.Config[name].Auto)
		fmt.Fprintf(&text, "\tleft=%v\n\tright=%v %v\n", w.Config[name].Local, w.Config[name].Peer, w.Config[name].Kind)
	}
	if w.Typo {
		text.WriteString(typo)
	}
	return &libreswan.Config{Root: ConfigPath, Files: map[string]libreswan.File{ConfigPath: {Text: text.String()}}}
}

func hasTypo(config *libreswan.Config) bool {
	return strings.HasSuffix(config.Files[ConfigPath].Text, typo)
}

func definitionsIn(config *libreswan.Config) map[string]Definition {
	definitions := map[string]Definition{}
	for name, settings := range config.Text().Sections {
		var encoded []byte
		var definition Definition
		_, text, _ := strings.Cut(string(settings), definitionKey)
		if _, err := fmt.Sscanf(text, "%x", &encoded); err != nil || json.Unmarshal(encoded, &definition) != nil {
			panic("the model can't read " + settings)
		}
		definition.InitialContact = strings.Contains(string(settings), "initial-contact=yes")
		definitions[name] = definition
	}
	return definitions
}

func autosIn(config *libreswan.Config) map[string]libreswan.Auto {
	autos := map[string]libreswan.Auto{}
	for name, definition := range definitionsIn(config) {
		autos[name] = definition.Auto
	}
	return autos
}

func (in installation) Files(context.Context) (*libreswan.Config, error) {
	return in.Peek(in.build, ConfigPath)
}

// Peek finds any other file missing.
func (in installation) Peek(_ *pluto.Build, path string) (*libreswan.Config, error) {
	if path != ConfigPath {
		return &libreswan.Config{Root: path}, nil
	}
	in.world.Lock()
	defer in.world.Unlock()
	return in.world.files(), nil
}

func (in installation) Define(_ context.Context, _ *pluto.Build, config *libreswan.Config, sections []string) (_ pluto.Definitions, said string) {
	definitions := definitionsIn(config)
	in.world.Lock()
	defer in.world.Unlock()
	var sent [][]byte
	for _, name := range sections {
		if definition, there := definitions[name]; there && !hasTypo(config) {
			sent = append(sent, Defining(in.recorded.Addconn(name, libreswan.AutoAdd)[0], in.world.Resolve(definition)))
		}
	}
	return pluto.DefinitionsIn(in.build.Protocol, sent), ""
}

// Review rehearses in a world of its own. It doesn't try routes.
func (in installation) Review(ctx context.Context, config *libreswan.Config, depth pluto.Depth) (pluto.Review, error) {
	if hasTypo(config) {
		return pluto.Review{Config: config, Faults: []status.Fault{{Kind: status.FaultStart, Message: errTypo.Error(), Remedy: "correct it"}}}, nil
	}
	review := pluto.Review{Config: config, Autos: autosIn(config)}
	if !depth.Rehearse {
		return review, nil
	}
	sections, definitions := slices.Sorted(maps.Keys(review.Autos)), definitionsIn(config)
	review.Definitions, _ = in.Define(ctx, in.build, config, sections)
	in.world.Lock()
	defer in.world.Unlock()
	if in.world.NoNamespaces {
		return review, nil
	}
	stage := NewWorld(in.world.Version, slices.Collect(maps.Keys(in.world.Devices()))...)
	daemon := stage.NewDaemon(deafListener{})
	defer daemon.Kill()
	for _, name := range sections {
		if reply := daemon.Add(name, in.world.Resolve(definitions[name]), true); !reply.Added() {
			review.Faults = append(review.Faults, pluto.Rejection(config.Text(), name, reply.Failure()))
		}
	}
	daemon.Listen()
	review.Rehearsed = whack.LoadedIn(daemon.Listing())
	return review, nil
}

// A deafListener is for a pluto whose log nobody reads.
type deafListener struct{}

func (deafListener) Established(whack.Established) {}
func (deafListener) Installing(string)             {}
func (deafListener) GivenUp(string)                {}
func (deafListener) Failed(whack.Failure)          {}
func (deafListener) Debugging() bool               { return false }
