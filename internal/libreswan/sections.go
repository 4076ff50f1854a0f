package libreswan

import (
	"context"
	"maps"
	"strings"
)

// An Auto is what a section's auto= asks pluto to do at its start. The empty one is for a section that pluto ignores.
// The ledger stores these values.
type Auto string

// The settings.
const (
	AutoAdd   Auto = "add"
	AutoRoute Auto = "route"
	AutoStart Auto = "start"
)

// Autos returns the sections that pluto loads by itself, each with what it does to it then.
func (in Install) Autos(ctx context.Context, config string) (map[string]Auto, error) {
	autos := map[string]Auto{}
	// Each list is a part of the first, and overrides those before it. Addconn's list of routes includes what it starts.
	for _, pass := range []struct {
		option string
		auto   Auto
	}{{"--listall", AutoAdd}, {"--listignore", ""}, {"--listroute", AutoRoute}, {"--liststart", AutoStart}} {
		names, err := in.list(ctx, config, pass.option)
		if err != nil {
			return nil, err
		}
		for name := range names {
			autos[name] = pass.auto
			if pass.auto == "" {
				delete(autos, name)
			}
		}
		if len(autos) == 0 {
			break
		}
	}
	return autos, nil
}

func (in Install) list(ctx context.Context, config, option string) (map[string]bool, error) {
	out, err := in.Reaper.Output(ctx, in.Addconn, "--config", config, option)
	names := map[string]bool{}
	for name := range strings.FieldsSeq(out) {
		names[name] = true
	}
	return names, err
}

// AutosTakingBack returns the autos that there are once those sections are as they were before. Autos that are not known stay so.
func AutosTakingBack(autos map[string]Auto, sections []string, before map[string]Auto) map[string]Auto {
	autos = maps.Clone(autos)
	for _, section := range sections {
		if delete(autos, section); before[section] != "" && autos != nil {
			autos[section] = before[section]
		}
	}
	return autos
}
