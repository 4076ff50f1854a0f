// Package xfrmtest is a model of the kernel's SAs and policies, as far as the supervisor relies on them. The lab shows that the real one agrees.
package xfrmtest

import (
	"errors"
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
)

// A Kernel is for one goroutine at a time. Its zero value is empty.
type Kernel struct {
	// Policies are in their order of precedence among equals, and SAs with the last to be installed first.
	Policies []xfrm.Policy
	SAs      []xfrm.SA

	// Before, if set, runs before each change, and refuses it by returning an error. After runs after each.
	Before func() error
	After  func()
	// Skip is a policy that the next dump misses. Overtake runs once, just after the next dump.
	Skip     xfrm.Key
	Overtake func()
	// Spared picks the SAs that outlast pluto's delete, if it is set.
	Spared xfrm.Pardon
	// Queues is set while outbound packets without an SA are not dropped.
	Queues bool

	lastIndex uint32
}

// ErrRefused is for Before to return.
var ErrRefused = errors.New("the model refuses")

func (k *Kernel) change(f func()) error {
	if k.Before != nil {
		if err := k.Before(); err != nil {
			return err
		}
	}
	f()
	if k.After != nil {
		k.After()
	}
	return nil
}

// TakeTurn has nobody to wait for.
func (*Kernel) TakeTurn() (done func(), taken bool) { return func() {}, true }

// Dump returns a copy.
func (k *Kernel) Dump() (xfrm.Dump, error) {
	policies := slices.DeleteFunc(slices.Clone(k.Policies), func(p xfrm.Policy) bool { return p.Key == k.Skip })
	k.Skip = xfrm.Key{}
	dump := xfrm.Dump{Policies: policies, SAs: slices.Clone(k.SAs)}
	if overtake := k.Overtake; overtake != nil {
		k.Overtake = nil
		overtake()
	}
	return dump, nil
}

// Place is Put without Before and After. A replacement inherits its predecessor's place.
func (k *Kernel) Place(p xfrm.Policy) {
	p.Added = uint64(time.Now().Unix())
	if i := slices.IndexFunc(k.Policies, func(old xfrm.Policy) bool { return old.Key == p.Key }); i >= 0 {
		p.Index = k.Policies[i].Index
		k.Policies[i] = p
	} else {
		k.lastIndex++
		p.Index = k.lastIndex
		k.Policies = append(k.Policies, p)
	}
}

// Put adds or replaces a policy.
func (k *Kernel) Put(p xfrm.Policy) error { return k.change(func() { k.Place(p) }) }

// DeletePolicy succeeds if there is no such policy.
func (k *Kernel) DeletePolicy(key xfrm.Key) error {
	return k.DeletePolicyIf(key, func(xfrm.Policy) bool { return true })
}

// DeletePolicyIf deletes the policy only if it is the one that is meant.
func (k *Kernel) DeletePolicyIf(key xfrm.Key, meant func(xfrm.Policy) bool) error {
	return k.change(func() {
		k.Policies = slices.DeleteFunc(k.Policies, func(p xfrm.Policy) bool { return p.Key == key && meant(p) })
	})
}

// AddSA is what only pluto does.
func (k *Kernel) AddSA(sa xfrm.SA) error {
	sa.Added = uint64(time.Now().Unix())
	return k.change(func() { k.SAs = slices.Insert(k.SAs, 0, sa) })
}

// DeleteSA succeeds if there is no such SA.
func (k *Kernel) DeleteSA(id xfrm.SAID) error {
	return k.change(func() { k.SAs = slices.DeleteFunc(k.SAs, func(sa xfrm.SA) bool { return sa.SAID == id }) })
}

// DeleteForPluto is DeleteSA, unless the SA is spared. It then comes back ahead of all others.
// The real kernel lacks such an SA for a moment, which the model leaves out.
func (k *Kernel) DeleteForPluto(id xfrm.SAID) error {
	if k.Spared != nil {
		if terms, spared := k.Spared(*k.SA(id.SPI)); spared {
			err := k.change(func() {
				back := *k.SA(id.SPI)
				back.Lifetime = terms.Lifetime
				k.SAs = slices.DeleteFunc(k.SAs, func(sa xfrm.SA) bool { return sa.SAID == id })
				k.SAs = slices.Insert(k.SAs, 0, back)
			})
			for _, sender := range terms.Senders {
				err = errors.Join(err, k.Put(sender))
			}
			return err
		}
	}
	return k.DeleteSA(id)
}

// Spare sets Spared while f runs.
func (k *Kernel) Spare(pardon xfrm.Pardon, f func()) error {
	k.Spared = pardon
	f()
	k.Spared = nil
	return nil
}

// DropsWithoutSA is the opposite of Queues.
func (k *Kernel) DropsWithoutSA() bool { return !k.Queues }

// SetDropsWithoutSA never fails.
func (k *Kernel) SetDropsWithoutSA(drop bool) error {
	k.Queues = !drop
	return nil
}

// SetLifetime changes an SA's limits.
func (k *Kernel) SetLifetime(id xfrm.SAID, l xfrm.Lifetime) error {
	return k.change(func() { k.SA(id.SPI).Lifetime = l })
}

// Expire removes the policies and SAs that have reached their time limit.
func (k *Kernel) Expire() {
	now := uint64(time.Now().Unix())
	for i := len(k.Policies) - 1; i >= 0; i-- {
		if p := &k.Policies[i]; p.Lifetime.HardAdd != 0 && now >= p.Added+p.Lifetime.HardAdd {
			_ = k.DeletePolicy(p.Key) // it comes round again
		}
	}
	for i := len(k.SAs) - 1; i >= 0; i-- {
		if sa := &k.SAs[i]; sa.Lifetime.HardAdd != 0 && now >= sa.Added+sa.Lifetime.HardAdd {
			_ = k.DeleteSA(sa.SAID) // it comes round again
		}
	}
}

// SA finds an SA by its SPI. If there is none, the result is an empty one that is not in the kernel.
func (k *Kernel) SA(spi uint32) *xfrm.SA {
	for i := range k.SAs {
		if k.SAs[i].SPI == spi {
			return &k.SAs[i]
		}
	}
	return &xfrm.SA{}
}

// Lookup finds the policy that decides about a packet, or nil.
func (k *Kernel) Lookup(dir xfrm.Dir, packet xfrm.Selector) (best *xfrm.Policy) {
	for i := range k.Policies {
		if p := &k.Policies[i]; p.Dir == dir && (best == nil || p.Priority < best.Priority) && p.Overlaps(packet) {
			best = p
		}
	}
	return best
}

// The fates of a packet that no SA carries.
const (
	Dropped   = 0
	Cleartext = 1
)

// Send returns the SPI that a packet leaves on, or its other fate.
func (k *Kernel) Send(packet xfrm.Selector) uint32 {
	p := k.Lookup(xfrm.Out, packet)
	if p == nil || !p.Block && len(p.Templates) == 0 {
		return Cleartext
	}
	if p.Block {
		return Dropped
	}
	t := p.Templates[0]
	for i := range k.SAs {
		if sa := &k.SAs[i]; sa.Reqid == t.Reqid && sa.Dst == t.Dst && (t.SPI == 0 || t.SPI == sa.SPI) {
			return sa.SPI
		}
	}
	return Dropped
}

// Decider finds the policy that decides about an outbound packet, or in the other two directions, about its answer.
func (k *Kernel) Decider(dir xfrm.Dir, packet xfrm.Selector) *xfrm.Policy {
	if dir != xfrm.Out {
		packet = Reverse(packet)
	}
	return k.Lookup(dir, packet)
}

// PassesPlain reports whether an outbound packet, or in the other two directions its answer, passes without IPsec.
func (k *Kernel) PassesPlain(dir xfrm.Dir, packet xfrm.Selector) bool {
	p := k.Decider(dir, packet)
	return p == nil || !p.Block && len(p.Templates) == 0
}

// Accepts reports whether the answer to a packet is let in, if it comes on that SA: both to this host and to one behind it.
func (k *Kernel) Accepts(packet xfrm.Selector, spi uint32) bool {
	sa := k.SA(spi)
	admits := func(p *xfrm.Policy) bool {
		if p == nil || p.Block || len(p.Templates) == 0 {
			return false
		}
		t := &p.Templates[0]
		return t.Src == sa.Src && (t.Reqid == 0 || t.Reqid == sa.Reqid) && (t.SPI == 0 || t.SPI == spi)
	}
	return sa.SPI != 0 && admits(k.Decider(xfrm.In, packet)) && admits(k.Decider(xfrm.Forward, packet))
}

// Reverse is the traffic in the other direction.
func Reverse(s xfrm.Selector) xfrm.Selector {
	s.Src, s.Dst, s.SrcPort, s.DstPort, s.SrcPortMask, s.DstPortMask = s.Dst, s.Src, s.DstPort, s.SrcPort, s.DstPortMask, s.SrcPortMask
	return s
}
