package whack

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"
)

// A Setting is one thing that a request changes for the whole of pluto: a public key, the debugging options, an impairment,
// or the value of another option.
type Setting struct {
	// Bytes are a request that does nothing else, but for the listen that whack adds to the options of the IKE sockets.
	// They are nil if the value could not be read.
	Bytes []byte
	// Option names what is set, alike in every build. It is empty for a key.
	Option string
	// Group is the same for settings that can undo each other, such as the keys of one identity and algorithm.
	Group string
	// Overrides has a bit for each part of its group that the setting decides, whatever came before.
	// A setting with none takes the place of an earlier one of the same Option.
	Overrides uint64
	// Needs has a bit for each part of its group on which the setting's effect depends.
	Needs uint64
	// Toggle is set if a second one undoes the first.
	Toggle bool
}

// OptionDebug is the Option of the debugging options.
const OptionDebug = "debug"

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

// KeySetting describes the key of a Key request.
func (p *Protocol) KeySetting(r Request) Setting {
	s := Setting{Bytes: p.only(Key, r)}
	s.Group, s.Overrides = p.keyGroup(s.Bytes)
	return s
}

// Settings describes all that a request sets but for a key, in the order in which pluto does it.
// Each gets a request of its own, so that a one-off action which came with it is never repeated.
func (p *Protocol) Settings(r Request) (settings []Setting) {
	// Beside a name, debugging is for that connection.
	if r.Ops.Has(Debug) && r.Name == "" {
		settings = append(settings, p.debugging(r))
	}
	if r.Ops.Has(Set) {
		settings = append(settings, p.optionSettings(r)...)
	}
	return settings
}

// SettingOf picks what a request leaves one option at. The empty option is for its key or, as stored settings
// had no Option at first, for its debugging.
func (p *Protocol) SettingOf(r Request, option string) (Setting, bool) {
	if option == "" && r.Ops.Has(Key) {
		return p.KeySetting(r), true
	}
	for _, s := range slices.Backward(p.Settings(r)) {
		if s.Option == cmp.Or(option, OptionDebug) {
			return s, s.Bytes != nil
		}
	}
	return Setting{}, false
}

func (p *Protocol) debugging(r Request) Setting {
	s := Setting{Bytes: bytes.Clone(p.options.debugSample), Option: OptionDebug}
	// The request has one word of options to turn on, and one of options to turn off.
	for _, m := range p.marks[Debug] {
		s.Bytes[m.at] = r.Bytes[m.at]
		s.Overrides |= uint64(r.Bytes[m.at]) << (m.at % wordSize * 8)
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
func (p *Protocol) learnKeys(ctx context.Context, clients Clients) {
	plain := p.templates[Key]
	beforeID, _, _ := bytes.Cut(plain[p.strings:], []byte(sampleKeyID))
	p.keys.stringsBeforeID = bytes.Count(beforeID, []byte{0})

	longer, _ := one(clients.Whack(ctx, strings.Fields(commands[Key]+"c7"))) // the lengths tell of a failure
	added, _ := one(clients.Whack(ctx, strings.Fields(commands[Key]+" --addkey")))
	// Up to 5.2 whack decodes the key. Since then it sends the text, and counts its NUL.
	key, growth := sampleKey, 1
	if text := fmt.Sprintf("0x%x\x00", sampleKey); bytes.Contains(plain, []byte(text)) {
		key, growth = text, 2
	}
	keyAt := bytes.LastIndex(plain, []byte(key))
	if keyAt < p.strings || len(longer) != len(plain)+growth || len(added) != len(plain) {
		return
	}
	unlearned := p.keys
	p.keys.bytesAfterKey = len(plain) - keyAt - len(key)
	p.keys.lengthSlot = p.first(func(i int) bool { return int(plain[i]) == len(key) && int(longer[i]) == len(key)+growth })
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
