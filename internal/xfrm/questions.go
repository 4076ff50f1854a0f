package xfrm

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// This file overhears which peers send requests on IKE SAs that they take to be alive. Only the clear header of a request is looked at.
//
// It uses packet sockets, since those change nothing for anybody else. A UDP socket would compete with pluto for its port.
// A raw one has each packet checked against the policies, which counts errors in /proc/net/xfrm_stat.

const (
	ikePort, natTraversalPort = 500, 4500
	udpHeaderSize             = 8
	// nonESPMarkerSize is that of the zeros which tell IKE from ESP on the NAT-T port.
	nonESPMarkerSize = 4
	// exchangeTypeAt is the offset in the IKE header.
	exchangeTypeAt = 18
	// The exchanges that go on an existing IKE SA, in IKEv1 and in IKEv2.
	informationalV1, quickMode, createChildSA, informationalV2 = 5, 32, 36, 37

	ipv6HeaderSize = 40
	// tapRoom holds a few thousand packets. One that is lost is made up for by its retransmission.
	tapRoom = 4 << 20
	// mostQuestions bounds the time of one reading, in case they come faster than we read.
	mostQuestions = 10_000
)

// A tappedFamily is where a version of IP has what the tap needs.
type tappedFamily struct {
	etherType             uint16
	sourceAt, addressSize int
	// findUDP drops what is no UDP, and otherwise leaves the offset of its header in the register X.
	findUDP []bpf.Instruction
}

var tappedFamilies = []tappedFamily{
	{etherType: unix.ETH_P_IP, sourceAt: 12, addressSize: 4, findUDP: []bpf.Instruction{
		bpf.LoadAbsolute{Off: 9, Size: 1}, // the protocol
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_UDP, SkipFalse: 2},
		bpf.LoadAbsolute{Off: 6, Size: 2}, // a fragment's offset
		bpf.JumpIf{Cond: bpf.JumpBitsNotSet, Val: 0x1fff, SkipTrue: 1},
		bpf.RetConstant{Val: 0},
		bpf.LoadMemShift{Off: 0},
	}},
	{etherType: unix.ETH_P_IPV6, sourceAt: 8, addressSize: 16, findUDP: []bpf.Instruction{
		bpf.LoadAbsolute{Off: 6, Size: 1}, // the next header
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_UDP, SkipTrue: 1},
		bpf.RetConstant{Val: 0},
		bpf.LoadConstant{Dst: bpf.RegX, Val: ipv6HeaderSize},
	}},
}

// filter passes a question as far as the end of its source address, and nothing of any other packet.
func (f tappedFamily) filter() []bpf.Instruction {
	return slices.Concat(f.findUDP, []bpf.Instruction{
		bpf.LoadIndirect{Off: 2, Size: 2}, // the destination port
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: ikePort, SkipTrue: 5},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: natTraversalPort, SkipFalse: 9},
		bpf.LoadIndirect{Off: udpHeaderSize, Size: nonESPMarkerSize},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0, SkipFalse: 7},
		bpf.LoadIndirect{Off: udpHeaderSize + nonESPMarkerSize + exchangeTypeAt, Size: 1},
		bpf.Jump{Skip: 1},
		bpf.LoadIndirect{Off: udpHeaderSize + exchangeTypeAt, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: informationalV1, SkipTrue: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: quickMode, SkipTrue: 3},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: createChildSA, SkipTrue: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: informationalV2, SkipTrue: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: uint32(f.sourceAt + f.addressSize)},
	})
}

// A QuestionTap collects the senders of such requests, on all links of the namespace.
type QuestionTap struct {
	// sockets has one for each of the tappedFamilies.
	sockets []int
}

// OpenQuestionTap needs CAP_NET_RAW.
func OpenQuestionTap() (*QuestionTap, error) {
	tap := &QuestionTap{}
	for _, family := range tappedFamilies {
		// Without a protocol the socket gets nothing, so no packet comes before the filter does.
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err == nil {
			tap.sockets = append(tap.sockets, fd)
			err = family.listen(fd)
		}
		if err != nil {
			tap.Close()
			return nil, os.NewSyscallError("packet socket", err)
		}
	}
	return tap, nil
}

func (f tappedFamily) listen(fd int) error {
	assembled, err := bpf.Assemble(f.filter())
	if err != nil {
		return err
	}
	var program []unix.SockFilter
	for _, i := range assembled {
		program = append(program, unix.SockFilter{Code: i.Op, Jt: i.Jt, Jf: i.Jf, K: i.K})
	}
	if err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}); err != nil {
		return err
	}
	// In a user namespace this is refused, and the default size has to do.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, tapRoom)
	inNetworkOrder := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, f.etherType))
	return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: inNetworkOrder})
}

// Senders returns the source of each question since the last call. It waits for none.
func (t *QuestionTap) Senders() (senders []netip.Addr) {
	header := make([]byte, ipv6HeaderSize)
	for i, family := range tappedFamilies {
		for range mostQuestions {
			n, err := unix.Read(t.sockets[i], header)
			if errors.Is(err, unix.EAGAIN) {
				break
			}
			if n == family.sourceAt+family.addressSize {
				sender, _ := netip.AddrFromSlice(header[family.sourceAt:n])
				senders = append(senders, sender)
			}
		}
	}
	return senders
}

// Close returns at once. To close a packet socket the kernel waits for an RCU grace period, and no handover should wait with it.
func (t *QuestionTap) Close() {
	for _, fd := range t.sockets {
		go unix.Close(fd)
	}
}
