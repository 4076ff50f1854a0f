// Package whack speaks pluto's control protocol.
//
// A request is a raw C structure whose layout changes with each release, so none is written down here.
// Calibrate learns what it needs from the installed whack, and the recordings serve as our own requests.
// A reply is lines of text that end with the connection.
package whack

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
)

// Op is a set of operations. One request may carry several.
type Op uint32

// The operations that the supervisor tells apart. A request with none of them is relayed as it is.
const (
	Delete Op = 1 << iota
	Add
	Key
	Route
	Unroute
	Initiate
	Down
	Listen
	Unlisten
	Debug
	RereadSecrets
	Status
	BriefStatus
	ShowStates
	ProcessStatus
	TrafficStatus
	ConnectionStatus
	Shutdown
	// These four are a Dismissal.
	DeleteID
	DeleteUser
	Crash
	DeleteSAs
	// The rest qualify another operation.
	LeaveState
	Async
	// Replace marks an add from addconn, which replaces a connection of the same name.
	Replace
	// Set marks a request with a Setting other than a key or debugging. It may come with no operation.
	Set
	endOfOps

	// Dismissals end peers' tunnels, and Changes are all the operations that the supervisor follows.
	Dismissals = DeleteID | DeleteUser | Crash | DeleteSAs
	Changes    = Delete | Add | Key | Route | Unroute | Initiate | Down | Listen | Unlisten | Debug | Set | Dismissals
)

var opNames = strings.Fields(`delete add key route unroute initiate down listen unlisten debug rereadsecrets status
	briefstatus showstates processstatus trafficstatus connectionstatus shutdown deleteid deleteuser crash delete-sas
	leave-state asynchronous replace set`)

// Has reports whether any of ops is in the set.
func (o Op) Has(ops Op) bool { return o&ops != 0 }

func (o Op) String() string {
	var names []string
	for i, name := range opNames {
		if o.Has(1 << i) {
			names = append(names, name)
		}
	}
	if names == nil {
		return "other"
	}
	return strings.Join(names, "+")
}

// Main is the set's first operation.
func (o Op) Main() Op { return o &^ (LeaveState | Async | Replace | Set) & -o }

// A Request is one message to pluto.
type Request struct {
	Ops   Op
	Name  string
	Bytes []byte
	// layout is the protocol by which Ops and Name were read or written.
	layout *Protocol
}

func (r Request) String() string {
	if r.Name == "" {
		return r.Ops.String()
	}
	return fmt.Sprintf("%v %q", r.Ops, r.Name)
}

// MaxRequest is more than any whack sends.
const MaxRequest = 32 << 10

const magicSize, wordSize = 4, 8

// basicMagic begins a bare --status or --shutdown in every version. Calibration can't learn it,
// since 4.x's whack doesn't use it when it is given a socket.
var basicMagic = binary.NativeEndian.AppendUint32(nil, 0x77686b19)

// Errors of Parse.
var (
	ErrIncomplete = errors.New("the request is incomplete")
	ErrForeign    = errors.New("the request comes from another build of Libreswan than the running pluto")
)

// A Protocol is the request format of one build of Libreswan.
type Protocol struct {
	// Build changes whenever recorded requests may have stopped being valid.
	Build string

	network string
	// relay is set if nothing below is known but lacks.
	relay bool
	lacks Op

	magic     []byte
	strings   int // where the strings begin, the name first
	nuls      int // how many strings even an empty request has
	nameSlot  int // where the name's length is, or zero
	hostSlot  int
	crashSlot int   // where the address of --crash is, or zero
	pointers  []int // words that differ from run to run: most builds send some of the client's own addresses
	marks     map[Op][]mark
	templates map[Op][]byte
	withHost  []byte
	auto      autoField
	keys      keyLayout

	options optionLayout
}

// A mark is a byte that shows an operation: one with that value, or if that is zero, with any but zero.
type mark struct {
	at    int
	value byte
}

// Network is the socket type, as package net names it.
func (p *Protocol) Network() string { return p.network }

// Parse classifies a request, which it does not copy.
func (p *Protocol) Parse(data []byte) (Request, error) {
	r := Request{Bytes: data, layout: p}
	switch {
	case len(data) < magicSize:
		return r, ErrIncomplete
	case !p.Calibrated():
		return r, nil
	case !bytes.HasPrefix(data, p.magic) && !bytes.HasPrefix(data, basicMagic):
		return r, ErrForeign
	case len(data) < p.strings:
		return r, ErrIncomplete
	}
	for op, marks := range p.marks {
		if slices.ContainsFunc(marks, func(m mark) bool { return data[m.at] != 0 && (m.value == 0 || data[m.at] == m.value) }) {
			r.Ops |= op
		}
	}
	if !r.Ops.Has(Add) {
		r.Ops &^= Replace
	}
	if r.Ops.Has(LeaveState) {
		r.Ops |= Shutdown
	}
	if bytes.HasPrefix(data, basicMagic) && !r.Ops.Has(Status|Shutdown) {
		return r, ErrForeign
	}
	tail := data[p.strings:]
	if bytes.Count(tail, []byte{0}) < p.nuls {
		return r, ErrIncomplete
	}
	if p.nameSlot == 0 || binary.LittleEndian.Uint16(data[p.nameSlot:]) != 0 {
		name, _, ended := bytes.Cut(tail, []byte{0})
		// Only a key's bytes may follow a named request's last string.
		if !ended || len(name) > 0 && tail[len(tail)-1] != 0 && !r.Ops.Has(Key|Debug) && r.Ops != 0 {
			return r, ErrIncomplete
		}
		r.Name = string(name)
	}
	if r.Ops.Has(Replace) {
		r.Ops |= p.auto.read(data)
		// 5.4's addconn marks every add as asynchronous, which means nothing unless the add initiates.
		if !r.Ops.Has(Initiate) {
			r.Ops &^= Async
		}
	}
	// 5.x's whack uses the basic magic whenever there is a --status, and pluto then ignores the rest.
	if !bytes.HasPrefix(data, basicMagic) && len(p.optionSettings(r)) > 0 {
		r.Ops |= Set
	}
	return r, nil
}

// Understands reports whether this build's pluto would take a request for what it was read as. One that has waited through an
// upgrade can't simply be parsed again: all of 4.x have one magic number, so another build's bytes would pass for something else.
func (p *Protocol) Understands(r Request) bool {
	other := r.layout
	if p == other || other == nil {
		return p == other
	}
	return bytes.Equal(p.magic, other.magic) && p.strings == other.strings && p.nuls == other.nuls && maps.EqualFunc(p.marks, other.marks, slices.Equal)
}

// Request makes a request of our own. Only operations that take a name use it.
// An Initiate is asynchronous, and goes to host if that is not empty.
func (p *Protocol) Request(op Op, name, host string) Request {
	r := Request{Ops: op, Name: name, layout: p}
	if !p.Calibrated() {
		return r
	}
	r.Bytes = p.templates[op]
	if host != "" {
		r.Bytes = p.substitute(p.withHost, sampleHost, host, p.hostSlot)
	}
	if name != "" {
		r.Bytes = p.substitute(r.Bytes, sampleName, name, p.nameSlot)
	}
	return r
}

func (p *Protocol) substitute(data []byte, sample, text string, slot int) []byte {
	data = slices.Concat(data[:p.strings], bytes.Replace(data[p.strings:], []byte(sample), []byte(text), 1))
	if slot != 0 {
		length := int(binary.LittleEndian.Uint16(data[slot:])) + len(text) - len(sample)
		binary.LittleEndian.PutUint16(data[slot:], uint16(length))
	}
	return data
}

// Definition returns a copy of a request without the operations that whack can put beside an add,
// so that a replay does nothing but load the connection.
func (p *Protocol) Definition(r Request) []byte {
	return p.only(Add|Replace|Delete|Key|Debug, r)
}

// only returns a copy of a request's bytes with no operations but those, and no settings.
func (p *Protocol) only(kept Op, r Request) []byte {
	data := p.withoutOptions(r)
	// Addconn's adds route and initiate by their auto= alone. Their marks are others': where the operation is a number, the add's own.
	if r.Ops.Has(Replace) && r.Ops.Has(Route|Initiate) {
		data, kept = p.auto.onlyLoading(data), kept|Route|Initiate|Async
	}
	for op, marks := range p.marks {
		if r.Ops.Has(op) && !op.Has(kept) {
			for _, m := range marks {
				data[m.at] = 0
			}
		}
	}
	return data
}

// AddAs returns a request that only loads r's connection, under another name.
func (p *Protocol) AddAs(r Request, name string) Request {
	return Request{Ops: Add, Name: name, Bytes: p.substitute(p.only(Add, r), r.Name, name, p.nameSlot), layout: p}
}

// Renamed returns a copy of a request's bytes with another name.
func (p *Protocol) Renamed(r Request, name string) []byte {
	return p.substitute(r.Bytes, r.Name, name, p.nameSlot)
}

// Mentions reports whether a request may name an address, as a number up to 5.2 and as text since. It can say so by chance.
func (r Request) Mentions(addr netip.Addr) bool {
	return bytes.Contains(r.Bytes, addr.AsSlice()) || bytes.Contains(r.Bytes, []byte(addr.String()))
}

// RemoteHost is the address that an initiate names with --remote-host, if it does.
func (p *Protocol) RemoteHost(r Request) netip.Addr {
	if !r.Ops.Has(Initiate) || r.Ops.Has(Add) {
		return netip.Addr{}
	}
	afterName := bytes.Split(r.Bytes[p.strings:], []byte{0})[1:]
	for _, text := range afterName {
		if addr, err := netip.ParseAddr(string(text)); err == nil {
			return addr
		}
	}
	return netip.Addr{}
}

// OnlyLoading returns what is left of a request of addconn's without what auto= adds to loading, which may be nil.
func (p *Protocol) OnlyLoading(r Request) []byte {
	if !r.Ops.Has(Add) {
		return nil
	}
	return p.auto.onlyLoading(r.Bytes)
}

// Same reports whether two requests say the same.
func (p *Protocol) Same(a, b []byte) bool {
	a, b = bytes.Clone(a), bytes.Clone(b)
	for _, at := range p.pointers {
		if min(len(a), len(b)) >= at+wordSize {
			copy(a[at:at+wordSize], b[at:])
		}
	}
	return bytes.Equal(a, b)
}
