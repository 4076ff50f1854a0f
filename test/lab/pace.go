package lab

import (
	"net"
	"net/netip"
	"time"
)

// Pace returns a meter of the time that a datagram of some size takes from one end to the other, as the mean of a burst.
// Between namespaces the sender's CPU does all the work of the path, so the time is the inverse of its throughput.
func (n *Net) Pace(from, to Endpoint, size int) func() time.Duration {
	const burst = 200
	n.t.Helper()
	sender, receiver := n.bind(from, netip.AddrPort{}), n.bind(to, netip.AddrPort{})
	address, datagram := receiver.LocalAddr().(*net.UDPAddr).AddrPort(), make([]byte, size)
	return func() time.Duration {
		Must(n.t, receiver.SetReadDeadline(Deadline()))
		began := time.Now()
		for range burst {
			_, err := sender.WriteToUDPAddrPort(datagram, address)
			Must(n.t, err)
		}
		took := time.Since(began)
		for range burst {
			_, err := receiver.Read(datagram)
			Must(n.t, err)
		}
		return took / burst
	}
}
