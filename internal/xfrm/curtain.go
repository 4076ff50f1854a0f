package xfrm

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	curtainName  = "pluto-supervisor"
	curtainTable = "table inet " + curtainName
)

// LiftCurtain is the nft script that removes Curtain's rules, if they are there.
const LiftCurtain = curtainTable + " {}\ndelete " + curtainTable + "\n"

// Curtain is an nft script that drops whatever these policies would have protected or blocked, if it is about to leave
// or has arrived without IPsec. It covers the moment between a flush and Restore. Our own ESP, and UDP on encapPorts, pass.
//
// If we are killed in that moment, the curtain is all that is left. So the rule of each outbound policy that has a user, as ours do,
// carries the policy's key as its comment, for LeftoverCurtain.
func Curtain(policies []Policy, encapPorts []uint16) string {
	out := "rt ipsec exists accept\noif lo accept\nfib saddr type local meta l4proto { 50, 51 } accept\n"
	in := "meta ipsec exists accept\niif lo accept\nmeta l4proto { 50, 51 } accept\n"
	const forward = "meta ipsec exists accept\n"
	for _, port := range append([]uint16{500}, encapPorts...) {
		out += fmt.Sprintf("fib saddr type local udp sport %d accept\n", port)
		in += fmt.Sprintf("udp dport %d accept\n", port)
	}
	policies = slices.SortedStableFunc(slices.Values(policies), func(a, b Policy) int { return cmp.Compare(a.Priority, b.Priority) })
	chain := func(name, hook, exceptions string, dir Dir) string {
		return fmt.Sprintf("chain %s {\ntype filter hook %s priority 300\n%s%s}\n", name, hook, exceptions, curtainRules(policies, dir))
	}
	return LiftCurtain + curtainTable + " {\n" +
		chain("curtain", "postrouting", out, Out) + chain("arriving", "input", in, In) + chain("passing", "forward", forward, Forward) + "}\n"
}

// curtainRules takes policies in the order of their precedence.
func curtainRules(policies []Policy, dir Dir) string {
	var rules strings.Builder
	for _, p := range policies {
		// An XFRM interface drops by itself what no policy covers.
		if p.Dir != dir || p.IfID != 0 {
			continue
		}
		verdict := "drop"
		if !p.Block && len(p.Templates) == 0 {
			verdict = "accept"
		}
		if p.User != 0 && verdict == "drop" && dir == Out {
			verdict += ` comment "` + p.comment() + `"`
		}
		fmt.Fprintln(&rules, p.nftMatch(), verdict)
	}
	return rules.String()
}

// comment encodes the key in the 128 bytes that nft allows, which leave no room for a label.
func (k Key) comment() string {
	k.Label = ""
	data, _ := k.marshal() // only an attribute that is too long fails
	return base64.StdEncoding.EncodeToString(data)
}

func parseComment(comment string) (Key, bool) {
	data, decodeErr := base64.StdEncoding.DecodeString(comment)
	id, attrs, err := split[wirePolicyID](data)
	key := Key{Selector: id.Selector.selector(), Dir: Dir(id.Dir)}
	for _, attr := range attrs {
		if attr.Type == attrMark && err == nil {
			key.Mark, _, err = decode[Mark](attr.Data)
		}
	}
	return key, decodeErr == nil && err == nil && key.Src.IsValid() && key.Dst.IsValid()
}

// LeftoverCurtain reports whether a curtain is in place, and gives the keys that its rules carry.
func LeftoverCurtain() (keys []Key, there bool) {
	attrs, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: unix.NFTA_RULE_TABLE, Data: []byte(curtainName + "\x00")}})
	header := []byte{unix.NFPROTO_INET, unix.NFNETLINK_V0, 0, 0}
	// An error means that the kernel has no nftables, and so no curtain.
	rules, _ := request(unix.NETLINK_NETFILTER, unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETRULE, netlink.Dump, append(header, attrs...))
	for _, rule := range rules {
		attrs, _ := netlink.UnmarshalAttributes(rule.Data[min(len(header), len(rule.Data)):])
		for _, attr := range attrs {
			// nft stores a comment as a byte for its type, one for its length, and the text with a NUL.
			if attr.Type != unix.NFTA_RULE_USERDATA || len(attr.Data) < 2 {
				continue
			}
			if key, ok := parseComment(strings.TrimRight(string(attr.Data[2:]), "\x00")); ok {
				keys = append(keys, key)
			}
		}
	}
	return keys, len(rules) > 0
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
