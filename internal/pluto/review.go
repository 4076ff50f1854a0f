package pluto

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

// This file has Libreswan judge a config that no pluto has yet. The verb check, a reload, its dry run and a restart all go by that.

// A Review is what Libreswan makes of a config.
type Review struct {
	Config *libreswan.Config
	Faults []status.Fault
	// Unchecked says what could not be checked, and why.
	Unchecked []string
	// Autos is as for a Setup. It is nil if they could not be listed.
	Autos map[string]libreswan.Auto
	// Definitions are those of the sections that pluto loads by itself, and of any others that were asked for.
	Definitions Definitions
	// Rehearsed has the connections as a pluto of their own has listed them. It is nil if there could be none.
	Rehearsed *whack.Loaded
}

// Refused reports whether no pluto would start on the config.
func (r Review) Refused() bool {
	return slices.ContainsFunc(r.Faults, func(f status.Fault) bool { return f.Kind == status.FaultStart })
}

// A Depth is how far a review goes.
type Depth struct {
	// Rehearse has a pluto load the config. Without it addconn only reads the files, and there are no Definitions.
	Rehearse bool
	// Also has sections to load although pluto would not by itself.
	Also []string
}

func (in *installation) Review(ctx context.Context, config *libreswan.Config, depth Depth) (Review, error) {
	review := Review{Config: config}
	build, err := in.installed(ctx)
	if err != nil {
		return review, err
	}
	var reviewErr error
	err = in.withCopy(ctx, config, func(w workplace) { reviewErr = in.review(ctx, build, w, depth, &review) })
	if err = cmp.Or(ctx.Err(), err, reviewErr); err == nil {
		review.Autos, err = in.withEarlierAutos(ctx, config, review.Autos)
	}
	return review, err
}

// withEarlierAutos gives the sections whose edit has been taken back the auto= that they had.
func (in *installation) withEarlierAutos(ctx context.Context, config *libreswan.Config, autos map[string]libreswan.Auto) (map[string]libreswan.Auto, error) {
	for _, earlier := range config.Earlier {
		review, err := in.Review(ctx, earlier.Config, Depth{})
		if err != nil {
			return autos, err
		}
		autos = libreswan.AutosTakingBack(autos, earlier.Sections, review.Autos)
	}
	return autos, nil
}

func (in *installation) review(ctx context.Context, build *Build, w workplace, depth Depth, review *Review) error {
	text := review.Config.FilesAlone().Text()
	// Addconn reads all of a long config for each question, so they are asked side by side.
	var asking sync.WaitGroup
	var said string
	defer asking.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if depth.Rehearse && build.Protocol.Calibrated() {
		asking.Go(func() { review.Definitions, said = w.define(ctx, build, "--autoall") })
	}

	verdict := w.install.Judge(ctx, in.config.Args, w.copy)
	if verdict.Failure != nil {
		return text.Explain(verdict.Failure)
	}
	if verdict.Refusal != nil {
		review.Faults = []status.Fault{refusalFault(text, verdict.Refusal)}
		return nil
	}
	review.Autos = in.autosOf(ctx, build, text, w.copy)
	review.Faults = readingFaults(text, verdict.Warnings, review.Autos)
	if !depth.Rehearse {
		return nil
	}

	stage, err := in.setStage(ctx, build, w, text)
	if err != nil {
		return err
	}
	defer stage.strike()
	asking.Wait()
	if also := slices.DeleteFunc(slices.Clone(depth.Also), func(name string) bool { return review.Autos[name] != "" }); len(also) > 0 {
		more, words := w.define(ctx, build, append([]string{"--"}, also...)...)
		review.Definitions, said = review.Definitions.With(more), said+words
	}
	if build.Protocol.Calibrated() {
		review.noteUndefined(depth.Also, libreswan.NewComplaints(verdict.Warnings, said))
	}
	return stage.rehearse(ctx, review)
}

// noteUndefined finds the sections that addconn has made nothing of, or has complained about while it did.
func (r *Review) noteUndefined(also []string, complaints []string) {
	defined := r.Definitions.Sections()
	sections := slices.AppendSeq(slices.Clone(also), maps.Keys(r.Autos))
	slices.Sort(sections)
	for _, section := range slices.Compact(sections) {
		namesIt := slices.DeleteFunc(slices.Clone(complaints), func(line string) bool { return !strings.Contains(line, `"`+section+`"`) })
		switch {
		case len(namesIt) > 0:
			r.reject(section, strings.Join(namesIt, "; "))
		case !defined[section] && len(complaints) > 0:
			r.reject(section, strings.Join(complaints[:min(len(complaints), 3)], "; "))
		case !defined[section]:
			r.reject(section, "addconn makes no connection of it")
		}
	}
}

// reject notes the first thing that Libreswan says against a section.
func (r *Review) reject(section, words string) {
	if !r.Rejects(section) {
		r.Faults = append(r.Faults, Rejection(r.Config.Text(), section, words))
	}
}

// Rejects reports whether pluto would not have a section.
func (r Review) Rejects(section string) bool {
	return slices.ContainsFunc(r.Faults, func(f status.Fault) bool {
		return f.Kind == status.FaultConnection && f.Connection == status.Text(section)
	})
}

// listedAutos are the last that addconn has listed.
type listedAutos struct {
	mu    sync.Mutex
	build *Build
	text  *libreswan.Text
	autos map[string]libreswan.Auto
}

func (l *listedAutos) note(build *Build, text *libreswan.Text, autos map[string]libreswan.Auto) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.build, l.text, l.autos = build, text, autos
}

// of is nil unless the text has the same sections as the last, each with the same auto=.
func (l *listedAutos) of(build *Build, text *libreswan.Text) map[string]libreswan.Auto {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.build != build || !text.HasSameAutos(l.text) {
		return nil
	}
	return l.autos
}

// autosOf spares most edits the four readings that the lists take.
func (in *installation) autosOf(ctx context.Context, build *Build, text *libreswan.Text, config libreswan.Copy) map[string]libreswan.Auto {
	autos := in.listed.of(build, text)
	if autos == nil && !in.config.Install.Openswan {
		autos, _ = in.config.Install.Autos(ctx, config.Root) // without them, only a restart can apply the config
		in.listed.note(build, text, autos)
	}
	return autos
}

func (in *installation) Check(ctx context.Context, config *libreswan.Config, hasPlutoToLose bool) error {
	c := in.config
	var checkErr error
	err := in.withCopy(ctx, config, func(w workplace) {
		if checkErr = config.Text().Explain(c.Install.Judge(ctx, c.Args, w.copy).Refusal); checkErr != nil || !hasPlutoToLose {
			return
		}
		build, err := in.installed(ctx)
		if checkErr = errors.Join(err, c.lastSecrets.checkForRestart(ctx)); checkErr == nil {
			selftestErr := c.Install.Selftest(ctx, c.Args.With(libreswan.OptConfig, w.copy.Root), w.dir)
			checkErr = cmp.Or(w.copy.RestateError(selftestErr), build.whackErr)
		}
	})
	return cmp.Or(err, checkErr)
}
