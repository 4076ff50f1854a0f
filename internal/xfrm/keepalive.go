package xfrm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/jsimonetti/rtnetlink/v2"
	"golang.org/x/sys/unix"
)

// This file sends a packet through a tunnel whose only use is to be counted by the peer.
//
// It is an ICMP error of the type that RFC 4727 sets aside for experiments. No host answers an ICMP error, not even when its time to live
// has run out, and no application listens for one. It is within the tunnel's selectors, since older kernels note only
// packets that a policy has accepted. ESP's own dummy packet would not do: Linux drops that before it counts.

const (
	icmpSize                    = 8
	experimental, experimental6 = 253, 100
)

// CanKeepAlive reports whether an outbound policy has room for such a packet.
func (p Policy) CanKeepAlive() bool { return p.Proto == 0 && p.Label == "" && len(p.Templates) > 0 }

// KeepaliveSize is what such a packet adds to the bytes of the policy's SA.
func (p Policy) KeepaliveSize() uint64 {
	switch {
	case p.isTransport():
		return icmpSize
	case p.Src.Addr().Is6():
		return 40 + icmpSize
	}
	return 20 + icmpSize
}

func (p Policy) isTransport() bool {
	for _, t := range p.Templates {
		if t.Mode != ModeTransport {
			return false
		}
	}
	return true
}

// SendKeepalive sends one through an outbound policy's tunnel, which is between local and peer. It needs CAP_NET_RAW.
//
// The packet can't leave in the clear, even if the policy has gone meanwhile. Its socket has the policy's templates as a policy of its own,
// or is bound to the tunnel's XFRM interface, which drops what it can't encrypt.
func SendKeepalive(p Policy, local, peer netip.Addr) error {
	from, to := addressIn(p.Src, local), addressIn(p.Dst, peer)
	domain, protocol, level := unix.AF_INET, unix.IPPROTO_ICMP, unix.IPPROTO_IP
	transparent, hops, policyOption := unix.IP_TRANSPARENT, unix.IP_TTL, unix.IP_XFRM_POLICY
	message := make([]byte, icmpSize)
	if from.Is6() {
		domain, protocol, level = unix.AF_INET6, unix.IPPROTO_ICMPV6, unix.IPPROTO_IPV6
		transparent, hops, policyOption = unix.IPV6_TRANSPARENT, unix.IPV6_UNICAST_HOPS, unix.IPV6_XFRM_POLICY
		message[0] = experimental6 // the kernel fills in its checksum
	} else {
		message[0] = experimental
		binary.BigEndian.PutUint16(message[2:], ^binary.BigEndian.Uint16(message))
	}
	fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)

	var errs []error
	if p.IfID != 0 {
		errs = append(errs, bindToInterface(fd, p.IfID))
	} else {
		own := encode(wirePolicy{Selector: wireSelector{Family: uint16(domain)}, Lifetime: Unlimited, Dir: uint8(Out)})
		errs = append(errs, unix.SetsockoptString(fd, level, policyOption, string(append(own, p.wireTemplates()...))))
	}
	// So it goes no further than the peer's gateway. In transport mode there is no inner header, and it is for the peer itself.
	if !p.isTransport() {
		errs = append(errs, unix.SetsockoptInt(fd, level, hops, 1))
	}
	// A gateway may have no address in the subnet that it serves.
	errs = append(errs, unix.SetsockoptInt(fd, level, transparent, 1), unix.Bind(fd, sockaddrOf(from)))
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return unix.Sendto(fd, message, 0, sockaddrOf(to))
}

// addressIn is the gateway's own address if the subnet has that, and otherwise the subnet's first host.
func addressIn(subnet netip.Prefix, gateway netip.Addr) netip.Addr {
	first := subnet.Masked().Addr()
	switch {
	case subnet.Contains(gateway):
		return gateway
	case subnet.IsSingleIP():
		return first
	}
	return first.Next()
}

func sockaddrOf(addr netip.Addr) unix.Sockaddr {
	if addr.Is6() {
		return &unix.SockaddrInet6{Addr: addr.As16()}
	}
	return &unix.SockaddrInet4{Addr: addr.As4()}
}

// IfIDOfIpsec0 is what pluto gives that interface, since the kernel takes an if_id of zero for none.
const IfIDOfIpsec0 = 16384

// bindToInterface goes by the name that pluto gives the interface, and makes sure of its kind.
func bindToInterface(fd int, ifID uint32) error {
	name := fmt.Sprint("ipsec", ifID)
	if ifID == IfIDOfIpsec0 {
		name = "ipsec0"
	}
	found, err := net.InterfaceByName(name)
	if err != nil {
		return err
	}
	conn, err := rtnetlink.Dial(nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	link, err := conn.Link.Get(uint32(found.Index))
	if err != nil {
		return err
	}
	if info := link.Attributes.Info; info == nil || info.Kind != "xfrm" {
		return fmt.Errorf("%s is no XFRM interface", name)
	}
	return unix.BindToDevice(fd, name)
}
