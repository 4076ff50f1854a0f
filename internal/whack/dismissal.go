package whack

import (
	"bytes"
	"context"
	"net/netip"
	"slices"
	"strings"
)

// This file reads the requests that end peers' tunnels and leave their connections as they are.

// A Dismissal says whose tunnels such a request ends. Each field that is set picks some.
type Dismissal struct {
	// ID and User are the peer's identity and XAUTH user name, and Addr is its address.
	ID, User string
	Addr     netip.Addr
	// Connection picks all tunnels of that connection.
	Connection string
}

// dismissalCommands are whack's arguments for those requests. Libreswan 4 lacks the last four.
// The two that begin with "down" also tell pluto that the connection is no longer to be up.
var dismissalCommands = []struct {
	op      Op
	command string
}{
	{DeleteID, named + "--deleteid"},
	{DeleteUser, named + "--deleteuser"},
	{Crash, "--crash " + sampleHost},
	{DeleteSAs, named + "--delete-ike"},
	{DeleteSAs, named + "--delete-child"},
	{Down, named + "--down-ike"},
	{Down, named + "--down-child"},
}

// learnDismissals takes one sample of each. One that whack lacks is left out.
func (p *Protocol) learnDismissals(ctx context.Context, clients Clients) {
	record := func(command string) []byte {
		data, err := one(clients.Whack(ctx, strings.Fields(command)))
		if err != nil || len(data) < p.strings {
			return nil
		}
		return bytes.Clone(data)
	}
	// A rekey shares fields with the requests for one kind of SA, and any named request has the length of its name.
	// On 5.2 a request with an address points to its family, as an add does.
	others := [][]byte{p.templates[Route], p.templates[Add], record(named + "--rekey-ike"), record(named + "--rekey-child")}
	others = slices.DeleteFunc(others, func(data []byte) bool { return data == nil })

	for _, d := range dismissalCommands {
		sample := record(d.command)
		if sample == nil {
			continue
		}
		for _, at := range p.pointers {
			clear(sample[at : at+wordSize])
		}
		if m, found := p.markIn(sample, others); found {
			p.marks[d.op] = append(p.marks[d.op], m)
		}
		if d.op == Crash {
			p.crashSlot = max(0, bytes.Index(sample[:p.strings], netip.MustParseAddr(sampleHost).AsSlice()))
		}
	}
}

// Dismissal is the zero one for a request that is none.
func (r Request) Dismissal() (d Dismissal) {
	if r.Ops.Has(DeleteID) {
		d.ID = r.Name
	}
	if r.Ops.Has(DeleteUser) {
		d.User = r.Name
	}
	if r.Ops.Has(DeleteSAs) {
		d.Connection = r.Name
	}
	if r.Ops.Has(Crash) && r.layout.crashSlot != 0 {
		d.Addr = addressIn([16]byte(r.Bytes[r.layout.crashSlot:]))
	}
	return d
}

// addressIn reads the field in which Libreswan keeps an address of either family. One of IPv4 is followed by zeros.
func addressIn(field [16]byte) netip.Addr {
	if [12]byte(field[4:]) == [12]byte{} {
		return netip.AddrFrom4([4]byte(field[:4]))
	}
	return netip.AddrFrom16(field)
}

// WithoutNoMatch leaves out the line in which Libreswan 5 says that a dismissal has found no tunnel of its own.
func (r Reply) WithoutNoMatch() Reply {
	if strings.Count(string(r), "\n") == 1 && strings.Contains(string(r), " no connections matching ") {
		return ""
	}
	return r
}
