package reload

import (
	"context"
	"regexp"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// This file says whether files pass. They do unless they have a fault that the applied config lacks. Otherwise one partner's
// missing certificate would keep every other edit out.

// A candidate is a config that may become the applied one.
type candidate struct {
	pluto.Review
	// fresh has those of its faults that the applied config lacks.
	fresh []status.Fault
}

func anyFault(status.FaultKind) bool { return true }

// costsAConnection is for a start, which takes whatever else pluto starts with.
func costsAConnection(kind status.FaultKind) bool {
	return kind == status.FaultStart || kind == status.FaultMisread || kind == status.FaultConnection
}

func (c candidate) blocks(counts func(status.FaultKind) bool) bool {
	return slices.ContainsFunc(c.fresh, func(f status.Fault) bool { return counts(f.Kind) })
}

// reported has the faults that fail a reload although it applies the files: pluto lacks a section or a key that they have.
func (c candidate) reported() []status.Fault {
	return slices.DeleteFunc(slices.Clone(c.Faults), func(f status.Fault) bool { return f.Kind != status.FaultConnection && f.Kind != status.FaultSecret })
}

// consider has Libreswan judge the files. If they have faults, it judges the applied config too, as things stand now.
func (r *Reloader) consider(ctx context.Context, files *libreswan.Config, rehearse bool) (candidate, error) {
	review, err := r.config.Installation.Review(ctx, files, r.depthFor(files, rehearse))
	if err != nil {
		return candidate{}, err
	}
	// The secrets are no part of either config.
	fresh := slices.DeleteFunc(slices.Clone(review.Faults), func(f status.Fault) bool { return f.Kind == status.FaultSecret })
	applied := r.config.Store.Applied.Config()
	switch {
	case len(fresh) == 0 || review.Refused():
	case applied == nil || applied.Digest() == files.Digest():
		fresh = nil
	default:
		old, err := r.config.Installation.Review(ctx, applied, r.depthFor(applied, rehearse))
		if err != nil {
			return candidate{}, err
		}
		// That review goes by the files alone. What they have wrong in a section that was taken back is not in force.
		takenBack := applied.TakenBack()
		standing := slices.DeleteFunc(old.Faults, func(f status.Fault) bool { return slices.Contains(takenBack, f.Connection) })
		fresh = without(fresh, standing)
	}
	return candidate{review, fresh}, nil
}

// depthFor adds the sections that clients have had addconn read, since a reload applies those too.
func (r *Reloader) depthFor(config *libreswan.Config, rehearse bool) pluto.Depth {
	depth, sections := pluto.Depth{Rehearse: rehearse}, config.Text().Sections
	for _, e := range r.config.Store.Ledger.Entries() {
		section := whack.Section(e.Name)
		if _, there := sections[section]; there && e.Origin == intent.FromAddconn && e.FollowsConfig(config.Root) {
			depth.Also = append(depth.Also, section)
		}
	}
	slices.Sort(depth.Also)
	depth.Also = slices.Compact(depth.Also)
	return depth
}

var lineNumber = regexp.MustCompile(`: ?\d+\b`)

// without leaves out the faults that are among the others, wherever in the files their causes are now.
func without(faults, others []status.Fault) []status.Fault {
	placeless := func(f status.Fault) status.Fault {
		return status.Fault{Kind: f.Kind, Connection: f.Connection, Message: lineNumber.ReplaceAllString(f.Message, ":")}
	}
	known := map[status.Fault]int{}
	for _, f := range others {
		known[placeless(f)]++
	}
	return slices.DeleteFunc(faults, func(f status.Fault) bool {
		known[placeless(f)]--
		return known[placeless(f)] >= 0
	})
}

func refusalsOf(faults []status.Fault) (refusals []status.Refusal) {
	for _, f := range faults {
		refusals = append(refusals, status.Refusal{Name: f.Connection, Message: f.String()})
	}
	return refusals
}

func errorOf(faults []status.Fault) error { return status.Reload{Refused: refusalsOf(faults)}.Err() }
