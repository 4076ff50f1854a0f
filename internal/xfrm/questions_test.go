package xfrm

import (
	"encoding/binary"
	"slices"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

func TestTheTapPassesOnlyQuestions(t *testing.T) {
	ike := func(exchange byte) []byte {
		header := make([]byte, 28)
		header[0], header[exchangeTypeAt] = 0xab, exchange
		return header
	}
	udp := func(port uint16, payload ...[]byte) []byte {
		header := make([]byte, udpHeaderSize)
		binary.BigEndian.PutUint16(header[2:], port)
		return append(header, slices.Concat(payload...)...)
	}
	marker, spi := []byte{0, 0, 0, 0}, []byte{0, 0, 1, 0}
	const saInit, auth, mainMode = 34, 35, 2
	datagrams := []struct {
		name     string
		protocol byte
		bytes    []byte
		passes   bool
	}{
		{"a liveness check", unix.IPPROTO_UDP, udp(500, ike(37)), true},
		{"a rekey", unix.IPPROTO_UDP, udp(500, ike(36)), true},
		{"IKEv1's liveness check", unix.IPPROTO_UDP, udp(500, ike(5)), true},
		{"IKEv1's rekey on the NAT-T port", unix.IPPROTO_UDP, udp(4500, marker, ike(32)), true},
		{"a new IKE SA", unix.IPPROTO_UDP, udp(500, ike(saInit)), false},
		{"a new one in IKEv1", unix.IPPROTO_UDP, udp(500, ike(mainMode)), false},
		{"its authentication", unix.IPPROTO_UDP, udp(4500, marker, ike(auth)), false},
		{"ESP in UDP", unix.IPPROTO_UDP, udp(4500, spi, ike(37)), false},
		{"a NAT keepalive", unix.IPPROTO_UDP, udp(4500, []byte{0xff}), false},
		{"another port", unix.IPPROTO_UDP, udp(53, marker, ike(37)), false},
		{"TCP", unix.IPPROTO_TCP, udp(500, ike(37)), false},
	}
	four, six := tappedFamilies[0], tappedFamilies[1]
	headers := []struct {
		name            string
		family          tappedFamily
		bytes           []byte
		protocolAt      int
		isLaterFragment bool
	}{
		{"IPv4", four, []byte{0: 0x45, 6: 0x40, 19: 0}, 9, false},
		{"IPv4 with options", four, []byte{0: 0x46, 23: 0}, 9, false},
		{"a later fragment", four, []byte{0: 0x45, 7: 185, 19: 0}, 9, true},
		{"IPv6", six, []byte{0: 0x60, 39: 0}, 6, false},
	}
	for _, header := range headers {
		vm, err := bpf.NewVM(header.family.filter())
		if err != nil {
			t.Fatal(err)
		}
		for _, d := range datagrams {
			packet := slices.Concat(header.bytes, d.bytes)
			packet[header.protocolAt] = d.protocol
			want := 0
			if d.passes && !header.isLaterFragment {
				want = header.family.sourceAt + header.family.addressSize
			}
			if have, err := vm.Run(packet); err != nil || have != want {
				t.Errorf("%s, %s: %d bytes pass, want %d; error %v", header.name, d.name, have, want, err)
			}
		}
	}
}
