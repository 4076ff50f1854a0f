package whack

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
)

// Samples that calibration finds again in the recorded bytes. The longer ones show where lengths are kept.
const (
	sampleName       = "calibration"
	sampleLongerName = sampleName + "-longer"
	sampleHost       = "192.0.2.9"
	sampleLongerHost = sampleHost + "9"
	sampleKeyID      = "@calibration"
	sampleKey        = "\x01\x03\xc5"

	named        = "--name " + sampleName + " "
	sampleConfig = "conn " + sampleName + "\n\tleft=192.0.2.1\n\tright=192.0.2.2\n\tauthby=secret\n"
)

// commands are whack's arguments for each operation.
var commands = map[Op]string{
	Add:    named + "--psk --encrypt --host 192.0.2.1 --to --host 192.0.2.2",
	Delete: named + "--delete", Route: named + "--route", Unroute: named + "--unroute", Down: named + "--terminate",
	Initiate: named + "--initiate --asynchronous",
	Key:      fmt.Sprintf("--keyid %s --pubkeyrsa 0x%x", sampleKeyID, sampleKey),
	Listen:   "--listen", Unlisten: "--unlisten", RereadSecrets: "--rereadsecrets",
	Status: "--status", BriefStatus: "--briefstatus", ShowStates: "--showstates",
	ProcessStatus: "--processstatus", TrafficStatus: "--trafficstatus",
	Shutdown: "--shutdown", LeaveState: "--shutdown --leave-state",
}

// Calibrate learns the protocol of the installed Libreswan, by having its whack and addconn talk to a recorder at socket.
func Calibrate(ctx context.Context, install libreswan.Install, socket string) (*Protocol, error) {
	var errs []error
	for _, network := range socketTypes {
		p, err := Learn(ctx, Recorder{Install: install, Socket: socket, Network: network})
		if err == nil {
			return p, nil
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

// samples are the recordings that a Protocol is worked out from.
type samples struct {
	ops                                        map[Op][]byte
	longerName, synchronous, host, longerHost  []byte
	fromAddconn, debugOn, debugOff, connStatus []byte
	addAgain, fromAddconnAgain, impair         []byte
}

// Learn works the protocol out from what those clients send.
func Learn(ctx context.Context, clients Clients) (*Protocol, error) {
	var failure error
	try := func(command string) ([]byte, error) {
		if failure != nil {
			return nil, failure
		}
		return one(clients.Whack(ctx, strings.Fields(command)))
	}
	record := func(command string) (data []byte) {
		data, failure = try(command)
		return data
	}
	s := samples{ops: map[Op][]byte{}}
	for op, command := range commands {
		s.ops[op] = record(command)
	}
	s.longerName = record("--name " + sampleLongerName + " --route")
	s.synchronous = record(named + "--initiate")
	s.host = record(commands[Initiate] + " --remote-host " + sampleHost)
	s.longerHost = record(commands[Initiate] + " --remote-host " + sampleLongerHost)
	s.debugOn, s.debugOff = record("--debug all --debug tmi --debug private --debug crypt"), record("--debug none")
	s.addAgain, s.impair = record(commands[Add]), record(strings.Repeat("--impair none ", sampleImpairments))
	s.connStatus, _ = try("--connectionstatus") // only 5.x has it
	if failure != nil {
		return nil, failure
	}
	for _, sample := range []*[]byte{&s.fromAddconn, &s.fromAddconnAgain} {
		if *sample, failure = one(clients.Config(ctx, sampleConfig, "--", sampleName)); failure != nil {
			return nil, failure
		}
	}
	p, err := s.protocol()
	if err != nil {
		return nil, err
	}
	p.auto = p.learnAuto(ctx, clients)
	p.learnKeys(ctx, clients)
	p.learnOptions(ctx, clients, s)
	p.learnDismissals(ctx, clients)
	// Those samples may fail one by one, so the end of the context would pass for a build that lacks their options.
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// 4.x's magic number stays the same while its layout changes, so the program itself names the build.
	program, err := clients.Program()
	p.network, p.Build = clients.SocketType(), fmt.Sprintf("%.12x", sha256.Sum256(append(program, p.magic...)))
	return p, err
}

func one(requests [][]byte, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	if len(requests) != 1 {
		return nil, fmt.Errorf("one command made %d requests", len(requests))
	}
	return requests[0], nil
}

func (s samples) protocol() (*Protocol, error) {
	route, probe := s.ops[Route], s.ops[BriefStatus]
	p := &Protocol{
		strings: bytes.Index(route, []byte(sampleName)),
		marks:   map[Op][]mark{}, templates: maps.Clone(s.ops), withHost: s.host, auto: noAuto{},
	}
	if s.connStatus != nil {
		p.templates[ConnectionStatus] = s.connStatus
	}
	all := slices.AppendSeq([][]byte{s.longerName, s.synchronous, s.host, s.longerHost, s.fromAddconn, s.debugOn, s.debugOff, s.addAgain, s.fromAddconnAgain, s.impair}, maps.Values(p.templates))
	for _, data := range all {
		if p.strings < magicSize || len(data) < p.strings {
			return nil, errors.New("requests have no fixed part before the connection's name")
		}
	}
	p.magic = probe[:magicSize]
	p.nuls = bytes.Count(probe[p.strings:], []byte{0})
	p.nameSlot = p.first(func(i int) bool { return int(s.longerName[i]-route[i]) == len(sampleLongerName)-len(sampleName) })
	p.hostSlot = p.first(func(i int) bool { return int(s.longerHost[i]-s.host[i]) == len(sampleLongerHost)-len(sampleHost) })

	markOf := func(op Op, data []byte, others ...[]byte) {
		if m, found := p.markIn(data, others); found {
			p.marks[op] = []mark{m}
		}
	}
	for op, data := range p.templates {
		switch op {
		case Route, Unroute:
			markOf(op, data, s.ops[Delete], s.ops[Down])
		case LeaveState:
			markOf(op, data, s.ops[Shutdown])
		case Initiate:
			markOf(op, s.synchronous, route, s.ops[Unroute])
			markOf(Async, data, s.synchronous)
		default:
			markOf(op, data, route, s.ops[Unroute])
		}
	}
	// 4.x's addconn sets the delete flag. 5.x has a field that names the sender.
	if at := p.marks[Delete]; at != nil && s.fromAddconn[at[0].at] == at[0].value {
		p.marks[Replace] = at
	} else if i := p.first(func(i int) bool {
		return route[i] != 0 && route[i] == s.ops[Add][i] && s.fromAddconn[i] != 0 && s.fromAddconn[i] != route[i]
	}); i != 0 {
		p.marks[Replace] = []mark{{i, s.fromAddconn[i]}}
	}
	others := slices.AppendSeq([][]byte{s.impair}, maps.Values(s.ops))
	unused := func(i int) bool { return !slices.ContainsFunc(others, func(data []byte) bool { return data[i] != 0 }) }
	var debugWords []int
	for i := magicSize; i < p.strings; i++ {
		if s.debugOn[i]|s.debugOff[i] != 0 && unused(i) {
			debugWords = append(debugWords, i&^(wordSize-1))
		}
	}
	for i := magicSize; i < p.strings; i++ {
		// Debugging is a word of bits to turn on, and one of bits to turn off. The samples don't have every bit.
		if word := i &^ (wordSize - 1); unused(i) && slices.Contains(debugWords, word) {
			p.marks[Debug] = append(p.marks[Debug], mark{at: i})
		}
		if s.ops[Add][i] != s.addAgain[i] || s.fromAddconn[i] != s.fromAddconnAgain[i] {
			p.pointers = append(p.pointers, i&^(wordSize-1))
		}
	}
	return p, s.verify(p)
}

// markIn finds an operation's mark: the first byte that its sample sets and others don't. That is a flag up to 5.2, and a number since.
func (p *Protocol) markIn(sample []byte, others [][]byte) (_ mark, found bool) {
	at := p.first(func(i int) bool {
		return sample[i] != 0 && !slices.ContainsFunc(others, func(other []byte) bool { return other[i] == sample[i] })
	})
	return mark{at, sample[at]}, at != 0
}

// first returns the first position of the fixed part for which found is true, or zero.
func (p *Protocol) first(found func(int) bool) int {
	for i := magicSize; i < p.strings-1; i++ {
		if found(i) {
			return i
		}
	}
	return 0
}

// verify makes sure that the protocol reads every sample as what it is, and can write whack's own bytes.
func (s samples) verify(p *Protocol) error {
	want := map[Op][]byte{Initiate: s.synchronous, Initiate | Async: s.ops[Initiate], Shutdown | LeaveState: s.ops[LeaveState], Add | Replace: s.fromAddconn}
	for op, data := range p.templates {
		if !op.Has(Initiate | LeaveState) {
			want[op] = data
		}
	}
	for ops, data := range want {
		r, err := p.Parse(data)
		if r.Ops.Has(Replace) {
			r.Ops &^= Delete
		}
		if err != nil || r.Ops != ops || bytes.Contains(data, []byte(sampleName)) && !ops.Has(Key) && r.Name != sampleName {
			return errors.Join(fmt.Errorf("a request to %v reads as %v", ops, r), err)
		}
	}
	if !bytes.Equal(p.Request(Route, sampleLongerName, "").Bytes, s.longerName) ||
		!bytes.Equal(p.Request(Initiate, sampleName, sampleLongerHost).Bytes, s.longerHost) {
		return errors.New("our requests differ from whack's")
	}
	return nil
}
