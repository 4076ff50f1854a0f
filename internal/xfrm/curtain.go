package xfrm

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

const curtainTable = "table inet pluto-supervisor"

// LiftCurtain is the nft script that removes Curtain's rules, if they are there.
const LiftCurtain = curtainTable + " {}\ndelete " + curtainTable + "\n"

// Curtain is an nft script that drops whatever these policies would have protected or blocked, if it is about to
// leave without IPsec. It covers the moment between a flush and Restore. Our own ESP, and UDP from encapPorts, pass.
func Curtain(policies []Policy, encapPorts []uint16) string {
	var rules strings.Builder
	for _, port := range append([]uint16{500}, encapPorts...) {
		fmt.Fprintf(&rules, "fib saddr type local udp sport %d accept\n", port)
	}
	byPrecedence := func(a, b Policy) int { return cmp.Compare(a.Priority, b.Priority) }
	for _, p := range slices.SortedStableFunc(slices.Values(policies), byPrecedence) {
		// An XFRM interface drops by itself what no policy covers.
		if p.Dir != Out || p.IfID != 0 {
			continue
		}
		verdict := "drop"
		if !p.Block && len(p.Templates) == 0 {
			verdict = "accept"
		}
		fmt.Fprintln(&rules, p.nftMatch(), verdict)
	}
	return LiftCurtain + curtainTable + " {\nchain curtain {\ntype filter hook postrouting priority 300\n" +
		"rt ipsec exists accept\noif lo accept\nfib saddr type local meta l4proto { 50, 51 } accept\n" + rules.String() + "}\n}\n"
}

func (k Key) nftMatch() string {
	ip := "ip"
	if k.Dst.Addr().Is6() {
		ip = "ip6"
	}
	match := fmt.Sprintf("%s saddr %v %[1]s daddr %[3]v", ip, k.Src.Masked(), k.Dst.Masked())
	if k.Mark.Mask != 0 {
		match += fmt.Sprintf(" meta mark & %d == %d", k.Mark.Mask, k.Mark.Value&k.Mark.Mask)
	}
	if k.Proto == 0 {
		return match
	}
	match += fmt.Sprint(" meta l4proto ", k.Proto)
	// For ICMP, the selector's ports are the type and the code, a byte each.
	width := 16
	if k.Proto == 1 || k.Proto == 58 {
		width = 8
	}
	for i, port := range [][2]uint16{{k.SrcPort, k.SrcPortMask}, {k.DstPort, k.DstPortMask}} {
		if mask := port[1] & (1<<width - 1); mask != 0 {
			match += fmt.Sprintf(" @th,%d,%d & %d == %d", i*width, width, mask, port[0]&mask)
		}
	}
	return match
}
