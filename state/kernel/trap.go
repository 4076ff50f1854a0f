package kernel

import (
	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// This file tells pluto's traps from its tunnels.
//
// A trap has one template: ESP in transport mode, without addresses. Up to Libreswan 5.3 that has no reqid. Since 5.4 it has
// the connection's, and so looks exactly like the outbound policy of an SA in transport mode. Only the rest of the kernel tells which it is.

// IsTunnel tells a policy that uses SAs from a trap or a shunt.
func IsTunnel(p xfrm.Policy) bool {
	return !p.Block && len(p.Templates) > 0 && p.Templates[0].Reqid != 0 && !p.Unserved
}

// looksLikeATrap reports whether a policy is either a trap with a reqid or that of an SA in transport mode.
func looksLikeATrap(p xfrm.Policy) bool {
	if !IsTunnel(p) || len(p.Templates) != 1 {
		return false
	}
	t := p.Templates[0]
	return t.Proto == unix.IPPROTO_ESP && t.Mode == xfrm.ModeTransport && t.Dst.IsUnspecified() && t.SPI == 0
}

// Read is a dump in which the traps that have a reqid are marked as Unserved.
func Read(kernel Kernel) (xfrm.Dump, error) {
	dump, err := kernel.Dump()
	MarkUnserved(dump)
	return dump, err
}

// MarkUnserved takes a policy for a tunnel's if any other part of that tunnel is there: an SA, or an inbound policy.
// What is kept from an earlier pluto doesn't count, since the next one deals the same reqids anew.
func MarkUnserved(dump xfrm.Dump) {
	served := map[Flow]bool{}
	for _, sa := range dump.SAs {
		if sa.Mode == xfrm.ModeTransport && TagOf(sa.Lifetime) == 0 {
			served[FlowOf(sa)], served[FlowOf(sa).Reverse()] = true, true
		}
	}
	for _, p := range dump.Policies {
		if p.Dir == xfrm.In && looksLikeATrap(p) && TagOf(p.Lifetime) == 0 {
			served[FlowsOf(p)[0].Reverse()] = true
		}
	}
	for i, p := range dump.Policies {
		if p.Dir == xfrm.Out && looksLikeATrap(p) && TagOf(p.Lifetime) == 0 {
			dump.Policies[i].Unserved = !served[FlowsOf(p)[0]]
		}
	}
}

// WithoutReqid is a trap as it is kept for a dead pluto. The kernel hands a trap's reqid to pluto with each packet that it catches,
// and the next pluto would take that for whichever connection has the number by then.
func WithoutReqid(trap xfrm.Policy) xfrm.Policy {
	if trap.Unserved {
		template := trap.Templates[0]
		template.Reqid = 0
		trap.Templates, trap.Unserved = []xfrm.Template{template}, false
	}
	return trap
}
