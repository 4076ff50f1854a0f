package whack

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"
)

// A Setting is what a request changes for the whole of pluto: a public key, or the debugging options.
type Setting struct {
	// Bytes are a request that does nothing else.
	Bytes []byte
	// Group is the same for settings that can undo each other: the keys of one identity and algorithm, or all debugging.
	Group string
	// Overrides has a bit for each part of its group that the setting decides, whatever came before.
	Overrides uint64
}

// OverridesAll is for a setting that leaves nothing of the earlier ones in its group.
const OverridesAll = math.MaxUint64

// A keyLayout is where a Key request has its parts.
type keyLayout struct {
	// stringsBeforeID is how many strings come ahead of the identity. 4.x sends all, the empty ones too.
	stringsBeforeID int
	// lengthSlot is where the key's length is, or zero if that is not known. No key is then taken to replace another.
	lengthSlot int
	// bytesAfterKey is how much of the request follows the key, and addFlag is where --addkey shows.
	bytesAfterKey, addFlag int
}

// Setting describes a Key or Debug request.
func (p *Protocol) Setting(r Request) Setting {
	s := Setting{Bytes: p.only(Key|Debug, r)}
	if r.Ops.Has(Key) {
		s.Group, s.Overrides = p.keyGroup(s.Bytes)
		return s
	}
	// The request has one word of options to turn on, and one of options to turn off.
	for _, m := range p.marks[Debug] {
		s.Overrides |= uint64(s.Bytes[m.at]) << (m.at % wordSize * 8)
	}
	return s
}

// keyGroup names all of a request but the key itself. A key replaces those of its identity and algorithm, unless it comes with --addkey.
func (p *Protocol) keyGroup(request []byte) (group string, overrides uint64) {
	rest := bytes.Clone(request)
	if at := p.keys.lengthSlot; at != 0 {
		if rest[p.keys.addFlag] == 0 {
			overrides = OverridesAll
		}
		keyLength := int(binary.LittleEndian.Uint16(rest[at:]))
		rest[at], rest[at+1], rest[p.keys.addFlag] = 0, 0, 0
		rest = rest[:max(p.strings, len(rest)-keyLength-p.keys.bytesAfterKey)]
	}
	return fmt.Sprintf("%.12x", sha256.Sum256(rest)), overrides
}

// KeyID is the identity that a Key request is for.
func (p *Protocol) KeyID(r Request) []byte {
	all := bytes.SplitN(r.Bytes[p.strings:], []byte{0}, p.keys.stringsBeforeID+2)
	if len(all) <= p.keys.stringsBeforeID {
		return nil
	}
	return all[p.keys.stringsBeforeID]
}

// learnKeys compares the sample key with a longer one, and with one that is added to the others of its identity.
func (p *Protocol) learnKeys(ctx context.Context, recorder Recorder) {
	plain := p.templates[Key]
	beforeID, _, _ := bytes.Cut(plain[p.strings:], []byte(sampleKeyID))
	p.keys.stringsBeforeID = bytes.Count(beforeID, []byte{0})

	longer, _ := one(recorder.Whack(ctx, strings.Fields(commands[Key]+"c7"))) // the lengths tell of a failure
	added, _ := one(recorder.Whack(ctx, strings.Fields(commands[Key]+" --addkey")))
	keyAt := bytes.LastIndex(plain, []byte(sampleKey))
	if keyAt < p.strings || len(longer) != len(plain)+1 || len(added) != len(plain) {
		return
	}
	unlearned := p.keys
	p.keys.bytesAfterKey = len(plain) - keyAt - len(sampleKey)
	p.keys.lengthSlot = p.first(func(i int) bool { return int(plain[i]) == len(sampleKey) && int(longer[i]) == len(sampleKey)+1 })
	p.keys.addFlag = p.first(func(i int) bool { return plain[i] == 0 && added[i] == 1 })
	group, _ := p.keyGroup(plain)
	differs := func(request []byte) bool {
		other, _ := p.keyGroup(request)
		return other != group
	}
	if slices.ContainsFunc([][]byte{longer, added}, differs) {
		p.keys = unlearned
	}
}
