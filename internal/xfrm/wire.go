package xfrm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Message types and attributes of linux/xfrm.h.
const (
	msgNewSA       = 0x10
	msgDelSA       = 0x11
	msgGetSA       = 0x12
	msgNewPolicy   = 0x13
	msgDelPolicy   = 0x14
	msgGetPolicy   = 0x15
	msgUpdPolicy   = 0x19
	msgUpdSA       = 0x1a
	MsgFlushSA     = 0x1c // MsgFlushSA deletes every SA.
	MsgFlushPolicy = 0x1d // MsgFlushPolicy deletes every policy.

	attrAuth       = 1
	attrCrypt      = 2
	attrComp       = 3
	attrEncap      = 4
	attrTemplates  = 5
	attrSA         = 6
	attrPolicy     = 7
	attrLabel      = 8
	attrUsage      = 9
	attrReplay     = 10
	attrPolicyType = 16
	attrAEAD       = 18
	attrAuthTrunc  = 20
	attrMark       = 21
	attrReplayESN  = 23
	attrOffload    = 28
	attrIfID       = 31
	attrSADir      = 33
)

// The structures of linux/xfrm.h, as 64-bit kernels lay them out.
type (
	wireAddr [16]byte

	wireSelector struct {
		Dst, Src                                   wireAddr
		DstPort, DstPortMask, SrcPort, SrcPortMask [2]byte
		Family                                     uint16
		DstBits, SrcBits, Proto                    uint8
		_                                          [3]byte
		Ifindex, User                              uint32
	}
	wireID struct {
		Dst   wireAddr
		SPI   [4]byte
		Proto uint8
		_     [3]byte
	}
	wireUsage struct{ Bytes, Packets, Added, Used uint64 }

	wirePolicy struct {
		Selector                  wireSelector
		Lifetime                  Lifetime
		Usage                     wireUsage
		Priority, Index           uint32
		Dir, Action, Flags, Share uint8
		_                         [4]byte
	}
	wirePolicyID struct {
		Selector wireSelector
		Index    uint32
		Dir      uint8
		_        [3]byte
	}
	wireTemplate struct {
		ID                    wireID
		Family                uint16
		_                     [2]byte
		Src                   wireAddr
		Reqid                 uint32
		Mode, Share, Optional uint8
		_                     uint8
		Algorithms            [3]uint32
	}
	wireSA struct {
		Selector                  wireSelector
		ID                        wireID
		Src                       wireAddr
		Lifetime                  Lifetime
		Usage                     wireUsage
		Stats                     [3]uint32
		Seq, Reqid                uint32
		Family                    uint16
		Mode, ReplayWindow, Flags uint8
		_                         [7]byte
	}
	wireSAID struct {
		Dst    wireAddr
		SPI    [4]byte
		Family uint16
		Proto  uint8
		_      uint8
	}
)

type wireStruct interface {
	wirePolicy | wirePolicyID | wireTemplate | wireSA | wireSAID | wireUsage | Mark | uint32
}

// memory is a structure's own bytes. They are the kernel's layout, since all padding is spelt out.
// encoding/binary would take several times as long over a dump as the kernel does.
func memory[T wireStruct](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

func encode[T wireStruct](value T) []byte { return bytes.Clone(memory(&value)) }

func decode[T wireStruct](data []byte) (value T, rest []byte, err error) {
	if len(data) < len(memory(&value)) {
		return value, nil, io.ErrUnexpectedEOF
	}
	n := copy(memory(&value), data)
	return value, data[n:], nil
}

// split takes a message apart into its fixed structure and its attributes.
func split[T wireStruct](data []byte) (T, []netlink.Attribute, error) {
	head, rest, err := decode[T](data)
	if err != nil {
		return head, nil, err
	}
	attrs, err := netlink.UnmarshalAttributes(rest)
	return head, attrs, err
}

func join[T wireStruct](head T, attrs []netlink.Attribute) ([]byte, error) {
	rest, err := netlink.MarshalAttributes(attrs)
	return append(encode(head), rest...), err
}

func (w wireAddr) addr(family uint16) netip.Addr {
	if family == unix.AF_INET6 {
		return netip.AddrFrom16(w)
	}
	return netip.AddrFrom4([4]byte(w[:4]))
}

func toWire(addr netip.Addr) (w wireAddr) {
	copy(w[:], addr.AsSlice())
	return w
}

func family(addr netip.Addr) uint16 {
	if addr.Is6() {
		return unix.AF_INET6
	}
	return unix.AF_INET
}

var big = binary.BigEndian

func big16(n uint16) [2]byte { return [2]byte(big.AppendUint16(nil, n)) }
func big32(n uint32) [4]byte { return [4]byte(big.AppendUint32(nil, n)) }

func (w wireSelector) selector() Selector {
	return Selector{
		Src: netip.PrefixFrom(w.Src.addr(w.Family), int(w.SrcBits)), Dst: netip.PrefixFrom(w.Dst.addr(w.Family), int(w.DstBits)),
		SrcPort: big.Uint16(w.SrcPort[:]), SrcPortMask: big.Uint16(w.SrcPortMask[:]),
		DstPort: big.Uint16(w.DstPort[:]), DstPortMask: big.Uint16(w.DstPortMask[:]),
		Proto: w.Proto, Ifindex: w.Ifindex, User: w.User,
	}
}

func (s Selector) wire() wireSelector {
	return wireSelector{
		Src: toWire(s.Src.Addr()), SrcBits: uint8(s.Src.Bits()), Dst: toWire(s.Dst.Addr()), DstBits: uint8(s.Dst.Bits()),
		SrcPort: big16(s.SrcPort), SrcPortMask: big16(s.SrcPortMask), DstPort: big16(s.DstPort), DstPortMask: big16(s.DstPortMask),
		Family: family(s.Dst.Addr()), Proto: s.Proto, Ifindex: s.Ifindex, User: s.User,
	}
}

// parsePolicy reports false for a policy that a Dump leaves out.
func parsePolicy(data []byte) (Policy, bool, error) {
	w, attrs, err := split[wirePolicy](data)
	p := Policy{
		Key: Key{Selector: w.Selector.selector(), Dir: Dir(w.Dir)}, Priority: w.Priority, Block: w.Action != 0,
		Lifetime: w.Lifetime, Added: w.Usage.Added, Index: w.Index, flags: w.Flags, share: w.Share,
	}
	wanted := p.Dir <= Forward
	for _, attr := range attrs {
		var attrErr error
		switch attr.Type {
		case attrTemplates:
			p.Templates, attrErr = parseTemplates(attr.Data)
		case attrMark:
			p.Mark, _, attrErr = decode[Mark](attr.Data)
		case attrIfID:
			p.IfID, _, attrErr = decode[uint32](attr.Data)
		case attrLabel:
			p.Label = string(attr.Data)
		case attrOffload:
			p.offload = offloadRequest(attr.Data)
		case attrPolicyType:
			wanted = wanted && len(attr.Data) > 0 && attr.Data[0] == 0
		}
		err = errors.Join(err, attrErr)
	}
	return p, wanted, err
}

// The place of the flags in a struct xfrm_user_offload, and two of them.
const offloadFlagsAt, offloadInbound, offloadPacket = 4, 2, 4

// offloadRequest turns a policy's offload, as the kernel reports it, into the request for the same.
// The report of an inbound policy has a flag for its direction, which the kernel refuses in a request.
func offloadRequest(report []byte) string {
	request := slices.Clone(report)
	if len(request) > offloadFlagsAt {
		request[offloadFlagsAt] &^= offloadInbound
	}
	return string(request)
}

func parseTemplates(data []byte) ([]Template, error) {
	var templates []Template
	for len(data) > 0 {
		w, rest, err := decode[wireTemplate](data)
		if err != nil {
			return nil, err
		}
		templates = append(templates, Template{
			Src: w.Src.addr(w.Family), Dst: w.ID.Dst.addr(w.Family), SPI: big.Uint32(w.ID.SPI[:]), Reqid: w.Reqid,
			Proto: w.ID.Proto, Mode: w.Mode, Optional: w.Optional != 0, share: w.Share, algorithms: w.Algorithms,
		})
		data = rest
	}
	return templates, nil
}

// attribute gives a new SA this usage. The kernel ignores the one in the SA's own structure.
func (u wireUsage) attribute() netlink.Attribute {
	return netlink.Attribute{Type: attrUsage, Data: encode(u)}
}

func (m Mark) attributes() []netlink.Attribute {
	if m == (Mark{}) {
		return nil
	}
	return []netlink.Attribute{{Type: attrMark, Data: encode(m)}}
}

func (k Key) attributes() []netlink.Attribute {
	attrs := k.Mark.attributes()
	if k.IfID != 0 {
		attrs = append(attrs, netlink.Attribute{Type: attrIfID, Data: encode(k.IfID)})
	}
	if k.Label != "" {
		attrs = append(attrs, netlink.Attribute{Type: attrLabel, Data: []byte(k.Label)})
	}
	return attrs
}

func flag(set bool) uint8 {
	if set {
		return 1
	}
	return 0
}

// parseDeleted reads the kernel's broadcast of a deletion, which has the policy's own structure as an attribute.
func parseDeleted(data []byte) (Policy, error) {
	_, attrs, err := split[wirePolicyID](data)
	if err != nil {
		return Policy{}, err
	}
	at := slices.IndexFunc(attrs, func(a netlink.Attribute) bool { return a.Type == attrPolicy })
	if at < 0 {
		return Policy{}, io.ErrUnexpectedEOF
	}
	head, _, headErr := decode[wirePolicy](attrs[at].Data)
	whole, joinErr := join(head, attrs)
	p, _, err := parsePolicy(whole)
	return p, errors.Join(headErr, joinErr, err)
}

func (k Key) marshal() ([]byte, error) {
	return join(wirePolicyID{Selector: k.wire(), Dir: uint8(k.Dir)}, k.attributes())
}

func (p Policy) wireTemplates() (templates []byte) {
	for _, t := range p.Templates {
		templates = append(templates, encode(wireTemplate{
			ID: wireID{Dst: toWire(t.Dst), SPI: big32(t.SPI), Proto: t.Proto}, Family: family(t.Dst), Src: toWire(t.Src),
			Reqid: t.Reqid, Mode: t.Mode, Share: t.share, Optional: flag(t.Optional), Algorithms: t.algorithms,
		})...)
	}
	return templates
}

func (p Policy) marshal() ([]byte, error) {
	attrs := p.attributes()
	if templates := p.wireTemplates(); templates != nil {
		attrs = append(attrs, netlink.Attribute{Type: attrTemplates, Data: templates})
	}
	if p.offload != "" {
		attrs = append(attrs, netlink.Attribute{Type: attrOffload, Data: []byte(p.offload)})
	}
	return join(wirePolicy{
		Selector: p.wire(), Lifetime: p.Lifetime, Priority: p.Priority,
		Dir: uint8(p.Dir), Action: flag(p.Block), Flags: p.flags, Share: p.share,
	}, attrs)
}

// parseSA reports false for an SA with no algorithm: a larval one, or the kernel's own companion of an IPComp SA.
// So it does for the dummy that SetLifetime may leave for a moment.
func parseSA(data []byte) (SA, bool, error) {
	w, attrs, err := split[wireSA](data)
	sa := SA{
		SAID: SAID{Dst: w.ID.Dst.addr(w.Family), SPI: big.Uint32(w.ID.SPI[:]), Proto: w.ID.Proto},
		Src:  w.Src.addr(w.Family), Reqid: w.Reqid, Mode: w.Mode, Lifetime: w.Lifetime,
		Bytes: w.Usage.Bytes, Packets: w.Usage.Packets, Added: w.Usage.Added,
	}
	mature := false
	for _, attr := range attrs {
		switch attr.Type {
		case attrAuth, attrAuthTrunc, attrCrypt, attrAEAD, attrComp:
			mature = w.Usage.Bytes != spent.Bytes
			if key := keyOf(attr); len(key) > 0 && len(bytes.TrimLeft(key, "\x00")) == 0 {
				sa.Unrestorable = ErrKeysBlanked
			}
			clear(attr.Data)
		case attrOffload:
			if len(attr.Data) > offloadFlagsAt && attr.Data[offloadFlagsAt]&offloadPacket != 0 {
				sa.Unrestorable = ErrOffloaded
			}
		case attrMark:
			var markErr error
			sa.Mark, _, markErr = decode[Mark](attr.Data)
			err = errors.Join(err, markErr)
		case attrEncap:
			if len(attr.Data) >= 6 && binary.NativeEndian.Uint16(attr.Data) == unix.UDP_ENCAP_ESPINUDP {
				sa.SrcPort, sa.DstPort = big.Uint16(attr.Data[2:]), big.Uint16(attr.Data[4:])
			}
		}
	}
	return sa, mature, err
}

// keyOf is the part of an attribute that is a key, which is empty for all but algorithms.
func keyOf(attr netlink.Attribute) []byte {
	start := len(attr.Data)
	switch attr.Type {
	case attrAuth, attrCrypt:
		start = 68
	case attrAuthTrunc, attrAEAD:
		start = 72
	}
	return attr.Data[min(start, len(attr.Data)):]
}

func (id SAID) marshal() ([]byte, error) {
	return join(wireSAID{Dst: toWire(id.Dst), SPI: big32(id.SPI), Family: family(id.Dst), Proto: id.Proto}, id.Mark.attributes())
}
