package xfrm

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// A Port is a local UDP port of one address family.
type Port struct {
	Number uint16
	IPv6   bool
}

func (p Port) String() string {
	if p.IPv6 {
		return fmt.Sprint("udp6-", p.Number)
	}
	return fmt.Sprint("udp4-", p.Number)
}

// An EncapSocket makes the kernel decapsulate ESP that arrives on a UDP port, which it does only for as long
// as some socket asks for it. It is bound to the wildcard address, so pluto's sockets win while they exist.
type EncapSocket struct {
	conn *net.UDPConn
}

// ListenEncap opens the socket.
func ListenEncap(port Port) (*EncapSocket, error) {
	domain, level, policyOption := unix.AF_INET, unix.IPPROTO_IP, unix.IP_XFRM_POLICY
	var addr unix.Sockaddr = &unix.SockaddrInet4{Port: int(port.Number)}
	if port.IPv6 {
		domain, level, policyOption = unix.AF_INET6, unix.IPPROTO_IPV6, unix.IPV6_XFRM_POLICY
		addr = &unix.SockaddrInet6{Port: int(port.Number)}
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("holding %v: %w", port, err)
	}
	file := os.NewFile(uintptr(fd), port.String())
	defer file.Close()
	errs := []error{
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
		unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_ENCAP, unix.UDP_ENCAP_ESPINUDP),
	}
	if port.IPv6 {
		errs = append(errs, unix.SetsockoptInt(fd, level, unix.IPV6_V6ONLY, 1))
	}
	// A host-to-host tunnel's own policy would otherwise reject the ESP packets, as unprotected UDP.
	for _, dir := range []Dir{In, Out} {
		bypass := encode(wirePolicy{Selector: wireSelector{Family: uint16(domain)}, Lifetime: Unlimited, Dir: uint8(dir)})
		errs = append(errs, unix.SetsockoptString(fd, level, policyOption, string(bypass)))
	}
	if err := errors.Join(append(errs, unix.Bind(fd, addr))...); err != nil {
		return nil, fmt.Errorf("holding %v: %w", port, err)
	}
	socket, _, err := AdoptEncap(file)
	return socket, err
}

// AdoptEncap takes on a copy of a socket that ListenEncap opened, perhaps in an earlier process.
func AdoptEncap(file *os.File) (*EncapSocket, Port, error) {
	conn, err := net.FilePacketConn(file)
	if err != nil {
		return nil, Port{}, err
	}
	udp, ok := conn.(*net.UDPConn)
	if !ok {
		conn.Close()
		return nil, Port{}, fmt.Errorf("%s is no UDP socket", file.Name())
	}
	go func() {
		// What arrives here is IKE for a pluto that is away. The peer will send it again.
		for discard := make([]byte, 1); ; {
			if _, err := udp.Read(discard); errors.Is(err, net.ErrClosed) {
				return
			}
		}
	}()
	local, err := netip.ParseAddrPort(udp.LocalAddr().String())
	return &EncapSocket{udp}, Port{local.Port(), local.Addr().Is6()}, err
}

// Conn is the socket, for handing it on.
func (s *EncapSocket) Conn() *net.UDPConn { return s.conn }

// Close releases the port.
func (s *EncapSocket) Close() error { return s.conn.Close() }

// Keepalive sends RFC 3948's one-byte datagram, which keeps a NAT's mapping alive.
func (s *EncapSocket) Keepalive(from netip.Addr, to netip.AddrPort) error {
	var source []byte
	if from.Is4() {
		source = unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: from.As4()})
	} else {
		source = unix.PktInfo6(&unix.Inet6Pktinfo{Addr: from.As16()})
	}
	_, _, err := s.conn.WriteMsgUDPAddrPort([]byte{0xff}, source, to)
	return err
}
