package whack

import (
	"bytes"
	"context"
	"encoding/binary"
	"iter"
	"slices"
	"strings"
)

// This file finds the options that set something for the whole of pluto in a request, and writes a request for each alone.

// The parts of the global redirect, as bits of Overrides and Needs.
const (
	redirectGroup = "global-redirect"

	destinationsPart = 1 << 0
	redirectModePart = 1 << 1
)

// numberOptions are those whose value is in the fixed part of a request. Each sample sets every byte that a value can have.
// Of two for one option, the first that whack takes counts.
// They are in the order in which pluto carries them out, which is after the destinations of the redirect.
var numberOptions = []struct {
	command string
	setting Setting
}{
	// Pluto turns the redirect off instead if it has no destinations at that moment.
	{"--global-redirect yes", Setting{Option: "global-redirect", Group: redirectGroup, Overrides: redirectModePart, Needs: destinationsPart}},
	{"--ike-socket-bufsize 16843009", Setting{Option: "ike-socket-bufsize", Group: "ike-socket-bufsize", Overrides: OverridesAll}},
	{"--ike-socket-bufsize 65535", Setting{Option: "ike-socket-bufsize", Group: "ike-socket-bufsize", Overrides: OverridesAll}}, // the most that 5.3 takes
	{"--ike-socket-errqueue yes", Setting{Option: "ike-socket-errqueue", Group: "ike-socket-errqueue", Overrides: OverridesAll}},
	{"--ike-socket-errqueue-toggle", Setting{Option: "ike-socket-errqueue-toggle", Group: "ike-socket-errqueue", Toggle: true}},
	{"--ddos-busy", Setting{Option: "ddos-mode", Group: "ddos-mode", Overrides: OverridesAll}},
}

// An optionLayout has the options that this build's whack is known to take.
type optionLayout struct {
	numbers      []numberField
	destinations *textField
	impairments  *impairmentList
	debugSample  []byte
}

// A numberField is where a request has the value of one of the numberOptions. A request without that option has zeros there.
type numberField struct {
	setting   Setting
	sample    []byte
	positions []int
}

// A textField is where a request has a string.
type textField struct {
	// sample has none, which is what whack sends for an empty argument, in the span.
	sample []byte
	none   []byte
	span   span
	// stringsBefore is how many strings the sample has ahead of it. slot is where its length is, or zero on 4.x.
	stringsBefore, slot int
}

// A span is the bytes of a request from start up to end.
type span struct{ start, end int }

func (s span) of(data []byte) []byte { return data[s.start:s.end] }

// replaced returns a copy of data with other bytes in the span.
func (s span) replaced(data, other []byte) []byte {
	return slices.Concat(data[:s.start], other, data[s.end:])
}

// learnOptions takes one sample of each option. One that whack lacks, or that can't be made out, is relayed and not kept.
func (p *Protocol) learnOptions(ctx context.Context, clients Clients, s samples) {
	record := func(command string) []byte {
		data, err := one(clients.Whack(ctx, strings.Fields(command)))
		if err != nil || len(data) < p.strings {
			return nil
		}
		return data
	}
	p.options.debugSample = s.debugOn
	for _, option := range numberOptions {
		sample := record(option.command)
		known := slices.ContainsFunc(p.options.numbers, func(f numberField) bool { return f.setting.Option == option.setting.Option })
		if positions := p.ownBytes(sample); len(positions) > 0 && !known {
			p.options.numbers = append(p.options.numbers, numberField{option.setting, sample, positions})
		}
	}
	p.options.destinations = p.learnText(record("--global-redirect-to="))
	help, _ := clients.Printed(ctx, "--impair", "help") // the count of names tells of a failure
	p.options.impairments = p.learnImpairments(s.impair, help)
}

// ownBytes lists the positions of the fixed part that a sample sets, and that no plain operation does.
// Listen is one of those because the options for the IKE sockets imply it.
func (p *Protocol) ownBytes(sample []byte) (positions []int) {
	for i := magicSize; i < min(p.strings, len(sample)); i++ {
		shared := p.templates[BriefStatus][i] != 0 || p.templates[Listen][i] != 0
		if sample[i] != 0 && !shared && !slices.Contains(p.pointers, i&^(wordSize-1)) {
			positions = append(positions, i)
		}
	}
	return positions
}

// added finds what a sample has among its strings that a request without options lacks.
func (p *Protocol) added(sample []byte) (s span, ok bool) {
	plain := p.templates[BriefStatus]
	if len(sample) <= len(plain) {
		return s, false
	}
	s.start = p.strings
	for s.start < len(plain) && sample[s.start] == plain[s.start] {
		s.start++
	}
	s.end = s.start + len(sample) - len(plain)
	return s, bytes.Equal(sample[s.end:], plain[s.start:])
}

// fits reports whether a request can have the same option as a sample. Since 5.3 the operation is a number,
// and the same bytes mean different things to different operations.
func (p *Protocol) fits(data, sample []byte) bool {
	at := p.marks[Route][0].at
	numbered := at == p.marks[Unroute][0].at
	return !numbered || data[at] == sample[at]
}

func (p *Protocol) learnText(sample []byte) *textField {
	added, ok := p.added(sample)
	if !ok {
		return nil
	}
	// 4.x sends a NUL for a string that is not set. 5.x sends nothing, and has the length of one that is, with its NUL, in a slot.
	none, hasSlot := bytes.CutSuffix(added.of(sample), []byte{0})
	// Since 5.3 the text is empty, and so is one more NUL in front of those that end every request.
	for len(none) == 0 && added.start > p.strings && sample[added.start-1] == 0 {
		added.start--
	}
	f := &textField{
		sample: sample, none: none, span: span{added.start, added.start + len(none)},
		stringsBefore: bytes.Count(sample[p.strings:added.start], []byte{0}),
	}
	if !hasSlot {
		return f
	}
	positions := p.ownBytes(sample)
	if len(positions) != 1 || int(sample[positions[0]]) != len(none)+1 {
		return nil
	}
	f.slot = positions[0]
	return f
}

// number returns a request for the field's option alone, with the value that r gives it, or nil if r gives none.
func (p *Protocol) number(f numberField, r Request) []byte {
	if !p.fits(r.Bytes, f.sample) || !slices.ContainsFunc(f.positions, func(at int) bool { return r.Bytes[at] != 0 }) {
		return nil
	}
	data := bytes.Clone(f.sample)
	for _, at := range f.positions {
		data[at] = r.Bytes[at]
	}
	return data
}

// findText reports whether a request has the field's string, and where. The span is the zero one if that can't be told.
func (p *Protocol) findText(f *textField, r Request) (found span, there bool) {
	if f == nil || !p.fits(r.Bytes, f.sample) {
		return span{}, false
	}
	if f.slot == 0 {
		for s := range p.stringsFrom(r, f.stringsBefore) {
			return s, s.end > s.start
		}
		return span{}, false
	}
	length := int(binary.LittleEndian.Uint16(r.Bytes[f.slot:]))
	if length == 0 {
		return span{}, false
	}
	// 5.x leaves out the strings that are not set, so each of these moves ours back by one.
	before := f.stringsBefore
	for _, has := range []bool{r.Name != "", r.Ops.Has(Key), p.hostSlot != 0 && r.Bytes[p.hostSlot] != 0} {
		if has {
			before++
		}
	}
	var candidates []span
	for s := range p.stringsFrom(r, before) {
		if s.end-s.start+1 == length {
			candidates = append(candidates, s)
		}
	}
	// An add has any number of strings ahead of ours, which is then known by its length alone.
	if len(candidates) == 0 || len(candidates) > 1 && r.Ops.Has(Add) {
		return span{}, true
	}
	return candidates[0], true
}

// stringsFrom yields a request's strings, without their NULs, but for the first skip of them.
func (p *Protocol) stringsFrom(r Request, skip int) iter.Seq[span] {
	return func(yield func(span) bool) {
		for i, start := 0, p.strings; ; i++ {
			length := bytes.IndexByte(r.Bytes[start:], 0)
			if length < 0 || i >= skip && !yield(span{start, start + length}) {
				return
			}
			start += length + 1
		}
	}
}

// destinations describes the destinations of the global redirect that are in that span of a request.
func (p *Protocol) destinations(r Request, found span) Setting {
	f := p.options.destinations
	s := Setting{Option: "global-redirect-to", Group: redirectGroup, Overrides: destinationsPart}
	if found == (span{}) {
		return s
	}
	text := found.of(r.Bytes)
	s.Bytes = f.span.replaced(f.sample, text)
	if f.slot != 0 {
		binary.LittleEndian.PutUint16(s.Bytes[f.slot:], uint16(len(text)+1))
	}
	// Clearing the destinations also turns the redirect off.
	if bytes.Equal(text, f.none) {
		s.Overrides |= redirectModePart
	}
	return s
}

// optionSettings are a request's Settings but for debugging, which is an operation of its own.
func (p *Protocol) optionSettings(r Request) []Setting {
	settings := p.impairments(r)
	if found, there := p.findText(p.options.destinations, r); there {
		settings = append(settings, p.destinations(r, found))
	}
	for _, f := range p.options.numbers {
		if data := p.number(f, r); data != nil {
			f.setting.Bytes = data
			settings = append(settings, f.setting)
		}
	}
	return settings
}

// withoutOptions returns a copy of a request's bytes that neither sets nor impairs anything.
// Otherwise the replay of a key or a connection would repeat what came with it, and out of order.
func (p *Protocol) withoutOptions(r Request) []byte {
	r.Bytes = bytes.Clone(r.Bytes)
	if entries, there := p.findImpairments(r); there {
		r.Bytes = p.options.impairments.withEntries(r.Bytes, entries, nil)
	}
	if found, there := p.findText(p.options.destinations, r); there && found != (span{}) {
		if slot := p.options.destinations.slot; slot != 0 {
			binary.LittleEndian.PutUint16(r.Bytes[slot:], 0)
			found.end++ // its NUL
		}
		r.Bytes = found.replaced(r.Bytes, nil)
	}
	for _, f := range p.options.numbers {
		if !p.fits(r.Bytes, f.sample) {
			continue
		}
		for _, at := range f.positions {
			r.Bytes[at] = 0
		}
	}
	return r.Bytes
}
