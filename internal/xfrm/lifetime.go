package xfrm

import (
	"crypto/rand"
	"fmt"
	"math"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// spent is the usage of an SA that has passed any limit of bytes, and of time if it has one. The kernel lets no packet through it.
var spent = wireUsage{Bytes: math.MaxUint64, Added: 1}

// SetLifetime changes an SA's limits. Its sequence numbers, its counts and its traffic are not affected. The error is ESRCH if the SA has gone.
//
// The kernel's only request for this is a whole SA, of which it takes the limits. But if the SA has been deleted meanwhile, and a packet
// has left a larval one in its place, it installs the request as it is. A copy of the SA would then use its sequence numbers again.
// So the request is a dummy, with keys that nobody has and no use left, which is removed again if it has been installed.
func (k *Kernel) SetLifetime(id SAID, lifetime Lifetime) error {
	err := k.change(msgUpdSA, func() ([]byte, error) { return k.dummyFor(id, lifetime) })
	if err == nil {
		err = k.removeDummy(id)
	}
	if err != nil {
		return fmt.Errorf("limiting SA %v: %w", id, err)
	}
	return nil
}

func (k *Kernel) dummyFor(id SAID, lifetime Lifetime) ([]byte, error) {
	message, err := k.getSA(id)
	if err != nil {
		return nil, err
	}
	defer clear(message)
	sa, mature, err := parseSaved(message)
	defer wipe([]savedSA{sa})
	if err != nil {
		return nil, err
	}
	if !mature {
		return nil, unix.ESRCH
	}
	for _, attr := range sa.attrs {
		rand.Read(keyOf(attr))
	}
	sa.head.Lifetime = lifetime
	// The kernel builds the whole dummy before it copies the limits, and would give it to the NIC too.
	attrs := slices.DeleteFunc(slices.Clone(sa.attrs), func(a netlink.Attribute) bool { return a.Type == attrOffload })
	return join(sa.head, append(attrs, spent.attribute()))
}

// removeDummy returns ESRCH unless the real SA is there.
func (k *Kernel) removeDummy(id SAID) error {
	message, err := k.getSA(id)
	if err != nil {
		return err
	}
	defer clear(message)
	sa, _, err := decode[wireSA](message)
	if err != nil || sa.Usage.Bytes != spent.Bytes {
		return err
	}
	if err := k.DeleteSA(id); err != nil {
		return err
	}
	return unix.ESRCH
}
