package pluto

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/watch"
)

// This file reads the config while pluto runs.

// ErrBeingWritten is the error of Review for files that may be only half there.
var ErrBeingWritten = errors.New("a process is writing the config, or a file that it includes: let it finish, and try again")

// configFiles are the files of pluto's config.
type configFiles struct {
	tree libreswan.Tree

	mu sync.Mutex
	// latest is what they said at the last look, and accepted what pluto has.
	latest   *libreswan.Text
	accepted Review
}

func (in *installation) Text() *libreswan.Text {
	f := &in.files
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.latest == nil || f.latest.Stamp != f.tree.Stamp() {
		f.latest = libreswan.ReadText(&f.tree)
	}
	return f.latest
}

func (in *installation) Accept(review Review) {
	in.files.mu.Lock()
	defer in.files.mu.Unlock()
	in.files.accepted = review
}

func (in *installation) lastAccepted() Review {
	in.files.mu.Lock()
	defer in.files.mu.Unlock()
	accepted := in.files.accepted
	accepted.Text = cmp.Or(accepted.Text, &libreswan.Text{})
	return accepted
}

func (in *installation) Accepted() string { return in.lastAccepted().Text.Stamp }

func (in *installation) Review(ctx context.Context) (Review, error) {
	tree, accepted := &in.files.tree, in.lastAccepted()
	if !awaitWhole(ctx, tree) {
		return Review{}, cmp.Or(ctx.Err(), ErrBeingWritten)
	}
	review := Review{Config: tree.Root, Text: in.Text()}
	var verdict libreswan.Verdict
	if review.Autos = in.judgeExcerpt(ctx, review.Text, accepted); review.Autos == nil {
		verdict, review.Autos = in.judgeWhole(ctx)
	}
	if tree.Stamp() != review.Text.Stamp || watch.BeingWritten(tree) {
		return Review{}, ErrBeingWritten
	}
	if err := cmp.Or(ctx.Err(), review.Text.Explain(verdict.Refusal), review.Text.Explain(verdict.Failure), review.Text.Misread(accepted.Warnings, verdict.Warnings)); err != nil {
		return Review{}, err
	}
	review.Warnings = verdict.Warnings
	if complaints := libreswan.NewComplaints(accepted.Warnings, review.Warnings); len(complaints) > 0 && accepted.Text.Stamp != "" {
		return Review{}, fmt.Errorf(`%s: mend that, or have %s take the config as it is`, strings.Join(complaints, "; "), status.Command("restart", status.OwnUnit()))
	}
	if review.Autos != nil && accepted.Text.Stamp != "" {
		if err := review.Text.CheckEdit(accepted.Text, review.Autos); err != nil {
			return Review{}, err
		}
	}
	review.Emptied = slices.DeleteFunc(slices.Clone(review.Text.Blank), func(file string) bool { return slices.Contains(accepted.Text.Blank, file) })
	return review, nil
}

func (in *installation) judgeWhole(ctx context.Context) (verdict libreswan.Verdict, autos map[string]libreswan.Auto) {
	install := in.config.Install
	if verdict = install.Judge(ctx, in.config.Args); verdict.Refusal == nil && !install.Openswan {
		autos, _ = install.Autos(ctx, in.files.tree.Root) // without them, only a restart can apply the config
	}
	return verdict, autos
}
