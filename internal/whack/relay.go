package whack

import (
	"context"
	"fmt"
	"strings"

	"pluto-supervisor/internal/libreswan"
)

// This file is for a build that can't be calibrated: an old one, a future one, or one whose programs don't match.

// socketTypes are those that a control socket may have, as package net names them. 5.4 changed to the second.
var socketTypes = []string{"unix", "unixpacket"}

// Relay is the protocol of such a build. It takes any bytes for one request with no operation,
// and our own requests have no bytes in it: they are for a Forking to carry out.
func Relay(network string) *Protocol {
	return &Protocol{Build: "uncalibrated", network: network, relay: true}
}

// LearnRelay finds out what it takes to relay the installed whack, and to ask pluto through it. With an error, whack
// can't be made to send anything, and the protocol is a guess.
func LearnRelay(ctx context.Context, install libreswan.Install, socket string) (*Protocol, error) {
	var err error
	for _, network := range socketTypes {
		recorder := Recorder{Install: install, Socket: socket, Network: network}
		send := func(op Op) error {
			_, err := one(recorder.Whack(ctx, strings.Fields(commands[op])))
			return err
		}
		if err = send(Status); err != nil {
			continue
		}
		p := Relay(network)
		for _, op := range []Op{BriefStatus, ShowStates, ProcessStatus} {
			if send(op) != nil {
				p.lacks |= op
			}
		}
		return p, nil
	}
	return Relay(socketTypes[0]), fmt.Errorf("whack can't ask pluto for its status, so nothing would show whether pluto is well: %w", err)
}

// Calibrated reports whether we can tell what clients ask for.
func (p *Protocol) Calibrated() bool { return !p.relay }

// Lacks reports whether this build's whack has no option for a question, as those before 4.2 have none for ProcessStatus.
func (p *Protocol) Lacks(question Op) bool { return p.lacks.Has(question) }
