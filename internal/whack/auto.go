package whack

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

// This file finds the auto= setting in an add. 4.x has none there: its addconn routes and initiates by requests of their own.
// From 5.0 it is a number in the fixed part. From 5.4 it is text behind a key, and all that "ipsec start" and "ipsec ondemand" send.

// autoSettings are the values of auto=, each with what pluto does beyond loading the connection. The first does no more.
var autoSettings = []struct {
	text string
	op   Op
}{{"add", 0}, {"start", Initiate}, {"up", Initiate}, {"route", Route}, {"ondemand", Route}}

// An autoField is where an add has its auto= setting.
type autoField interface {
	// read gives Route, Initiate or nothing.
	read(add []byte) Op
	// onlyLoading returns a copy of the request with auto=add.
	onlyLoading(add []byte) []byte
}

type noAuto struct{}

func (noAuto) read([]byte) Op                { return 0 }
func (noAuto) onlyLoading(add []byte) []byte { return bytes.Clone(add) }

// A numberedAuto is one byte, with a value for each of autoSettings.
type numberedAuto struct {
	at     int
	values []byte
}

func (f numberedAuto) read(add []byte) Op {
	if i := bytes.IndexByte(f.values, add[f.at]); i >= 0 {
		return autoSettings[i].op
	}
	return 0
}

func (f numberedAuto) onlyLoading(add []byte) []byte {
	add = bytes.Clone(add)
	add[f.at] = f.values[0]
	return add
}

// A keyedAuto is a string that follows a word of its own. No other string can hold that word, which has zero bytes in it.
type keyedAuto struct {
	strings int
	key     []byte
}

func (f keyedAuto) find(add []byte) (text span, there bool) {
	at := bytes.Index(add[f.strings:], f.key)
	if at < 0 {
		return span{}, false
	}
	start := f.strings + at + len(f.key)
	length := bytes.IndexByte(add[start:], 0)
	return span{start, start + length}, length >= 0
}

func (f keyedAuto) read(add []byte) Op {
	text, there := f.find(add)
	for _, setting := range autoSettings {
		if there && strings.EqualFold(string(text.of(add)), setting.text) {
			return setting.op
		}
	}
	return 0
}

func (f keyedAuto) onlyLoading(add []byte) []byte {
	if text, there := f.find(add); there {
		return text.replaced(add, []byte(autoSettings[0].text))
	}
	return bytes.Clone(add)
}

// learnAuto compares addconn's adds for each of autoSettings. If they don't tell, pluto acts on auto= as it would without us.
func (p *Protocol) learnAuto(ctx context.Context, clients Clients) autoField {
	var config strings.Builder
	for i, setting := range autoSettings {
		fmt.Fprintf(&config, "%s\tauto=%s\n", strings.Replace(sampleConfig, sampleName, fmt.Sprint(sampleName, i), 1), setting.text)
	}
	requests, _ := clients.Config(ctx, config.String(), "--autoall") // the count tells
	adds := slices.DeleteFunc(requests, func(data []byte) bool {
		r, err := p.Parse(data)
		return err != nil || !r.Ops.Has(Add)
	})
	if len(adds) != len(autoSettings) {
		return noAuto{}
	}
	if field, found := p.findKeyedAuto(adds); found {
		return field
	}
	if field, found := p.findNumberedAuto(adds); found {
		return field
	}
	return noAuto{}
}

func (p *Protocol) findKeyedAuto(adds [][]byte) (keyedAuto, bool) {
	at := bytes.Index(adds[0][p.strings:], []byte("\x00"+autoSettings[0].text+"\x00")) + 1
	if at < wordSize {
		return keyedAuto{}, false
	}
	field := keyedAuto{strings: p.strings, key: adds[0][p.strings+at-wordSize : p.strings+at]}
	for i, setting := range autoSettings {
		if field.read(adds[i]) != setting.op {
			return keyedAuto{}, false
		}
	}
	return field, true
}

// findNumberedAuto looks for the one small number that differs between any two adds that do different things.
func (p *Protocol) findNumberedAuto(adds [][]byte) (numberedAuto, bool) {
	var found []numberedAuto
	for at := magicSize; at+4 <= p.strings; at += 4 {
		field, fits := numberedAuto{at: at}, true
		for _, add := range adds {
			number := binary.LittleEndian.Uint32(add[at:])
			field.values, fits = append(field.values, byte(number)), fits && number <= 0xff
		}
		for i, setting := range autoSettings {
			fits = fits && field.read(adds[i]) == setting.op
		}
		if fits {
			found = append(found, field)
		}
	}
	if len(found) != 1 {
		return numberedAuto{}, false
	}
	return found[0], true
}
