package xfrm

import (
	"errors"
	"net/netip"

	"github.com/jsimonetti/rtnetlink/v2"
	"golang.org/x/sys/unix"
)

// A Loopback is the one link of a new network namespace.
type Loopback struct{ conn *rtnetlink.Conn }

// OpenLoopback is for a thread that has just made the namespace. From then on any thread may use it.
func OpenLoopback() (*Loopback, error) {
	conn, err := rtnetlink.Dial(nil)
	return &Loopback{conn}, err
}

// Assign brings the link up with these addresses.
func (l *Loopback) Assign(addresses []netip.Addr) error {
	const index = 1
	err := l.conn.Link.Set(&rtnetlink.LinkMessage{Index: index, Change: unix.IFF_UP, Flags: unix.IFF_UP})
	for _, addr := range addresses {
		family := uint8(unix.AF_INET6)
		if addr.Is4() {
			family = unix.AF_INET
		}
		if addr.IsLoopback() {
			continue
		}
		err = errors.Join(err, l.conn.Address.New(&rtnetlink.AddressMessage{
			Family: family, PrefixLength: uint8(addr.BitLen()), Flags: unix.IFA_F_NODAD, Index: index,
			Attributes: &rtnetlink.AddressAttributes{Address: addr.AsSlice(), Local: addr.AsSlice()},
		}))
	}
	return err
}

// Close lets go of the namespace.
func (l *Loopback) Close() error { return l.conn.Close() }
