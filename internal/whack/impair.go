package whack

import (
	"encoding/binary"
	"regexp"
	"slices"
	"strings"
)

// sampleImpairments is how many impairments the sample has. No flag has that value, so it shows where the count is kept.
const sampleImpairments = 3

// impairmentNumberSize is that of the number with which each entry of the list begins.
const impairmentNumberSize = 4

// An impairmentList is where a request has its impairments: entries of one size, near its end.
type impairmentList struct {
	sample               []byte
	span                 span
	countSlot, entrySize int
	// settings has the impairments that last, by their numbers. The others are one-off actions.
	settings map[uint32]Setting
}

// valuePattern fits whack's description of an impairment's numeric argument if that is a value to keep. In 4.6 to 5.4 every
// action takes a number too, which names the SA, connection, message or event to act on. One that is described in
// a new way is taken for an action, since it is worse to repeat an action than to lose an impairment.
var valuePattern = regexp.MustCompile(`<unsigned>|^notification$|^transform |^value to set `)

// parseImpairments reads "whack --impair help", which lists them by their numbers, from 1. It also returns how many there are.
func parseImpairments(help string) (settings map[uint32]Setting, count uint32) {
	settings = map[uint32]Setting{}
	for line := range strings.Lines(help) {
		name, description, _ := strings.Cut(strings.TrimSpace(line), ": ")
		switch {
		case !strings.HasPrefix(line, " "):
			count++
			// 4.x writes the names with dashes, and 5.x with underscores.
			settings[count] = Setting{Option: "impair " + strings.ReplaceAll(name, "_", "-"), Group: "impair"}
		case name == "<unsigned>" && !valuePattern.MatchString(description):
			delete(settings, count)
		}
	}
	return settings, count
}

// learnImpairments needs a sample with nothing but "none" in each entry.
func (p *Protocol) learnImpairments(sample []byte, help string) *impairmentList {
	entries, ok := p.added(sample)
	size := len(entries.of(sample)) / sampleImpairments
	if !ok || size < impairmentNumberSize {
		return nil
	}
	positions := p.ownBytes(sample)
	// The count is a whole number of four bytes. Beside it is the list's address in whack, of which any one byte may have the same value.
	count := slices.IndexFunc(positions, func(at int) bool { return at%4 == 0 && binary.LittleEndian.Uint32(sample[at:]) == sampleImpairments })
	if count < 0 {
		return nil
	}
	list := &impairmentList{sample: sample, span: entries, countSlot: positions[count], entrySize: size}
	// "none" has the number after the last, which proves that the help was read right. If it was not, all are taken for actions.
	settings, last := parseImpairments(help)
	if none := binary.LittleEndian.Uint32(entries.of(sample)); none == last+1 {
		settings[none] = Setting{Option: "impair none", Group: "impair", Overrides: OverridesAll}
		list.settings = settings
	}
	return list
}

// findImpairments reports whether a request has impairments that pluto acts on, and where. It ignores those beside a name.
func (p *Protocol) findImpairments(r Request) (entries span, there bool) {
	list := p.options.impairments
	if list == nil || r.Name != "" || !p.fits(r.Bytes, list.sample) {
		return span{}, false
	}
	count := int(binary.LittleEndian.Uint16(r.Bytes[list.countSlot:]))
	entries.end = len(r.Bytes) - len(list.sample[list.span.end:])
	entries.start = entries.end - count*list.entrySize
	return entries, count > 0 && entries.start >= p.strings
}

// impairments describes those of a request that are settings.
func (p *Protocol) impairments(r Request) (settings []Setting) {
	entries, there := p.findImpairments(r)
	if !there {
		return nil
	}
	list := p.options.impairments
	for entry := range slices.Chunk(entries.of(r.Bytes), list.entrySize) {
		if s, lasts := list.settings[binary.LittleEndian.Uint32(entry)]; lasts {
			s.Bytes = list.withEntries(list.sample, list.span, entry)
			settings = append(settings, s)
		}
	}
	return settings
}

// withEntries returns a copy of a request with other entries in place of the old.
func (l *impairmentList) withEntries(data []byte, old span, entries []byte) []byte {
	data = old.replaced(data, entries)
	binary.LittleEndian.PutUint16(data[l.countSlot:], uint16(len(entries)/l.entrySize))
	return data
}
