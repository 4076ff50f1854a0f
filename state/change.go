package state

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// Kernel is the part of xfrm.Kernel that the Keeper uses.
type Kernel interface {
	TakeTurn() (done func(), taken bool)
	Dump() (xfrm.Dump, error)
	Put(p xfrm.Policy) error
	DeletePolicy(key xfrm.Key) error
	DeletePolicyIf(key xfrm.Key, meant func(xfrm.Policy) bool) error
	DeleteSA(id xfrm.SAID) error
	SetLifetime(id xfrm.SAID, lifetime xfrm.Lifetime) error
	Spare(pardon xfrm.Pardon, f func()) error
	DropsWithoutSA() bool
	SetDropsWithoutSA(drop bool) error
}

// A change is one request to the kernel.
type change interface {
	fmt.Stringer
	apply(k Kernel) error
}

type (
	put          struct{ xfrm.Policy }
	deletePolicy struct{ xfrm.Key }
	// deleteStale is for a dead pluto's policy, which the living one may replace at any moment.
	deleteStale struct{ xfrm.Policy }
	// deleteUnchanged is for such a policy that has no tag.
	deleteUnchanged struct{ xfrm.Policy }
	deleteSA        struct{ xfrm.SAID }
	limitSA         struct {
		xfrm.SAID
		lifetime xfrm.Lifetime
	}
)

func (c put) apply(k Kernel) error          { return k.Put(c.Policy) }
func (c deletePolicy) apply(k Kernel) error { return k.DeletePolicy(c.Key) }
func (c deleteSA) apply(k Kernel) error     { return k.DeleteSA(c.SAID) }

func (c deleteStale) apply(k Kernel) error {
	return k.DeletePolicyIf(c.Key, func(now xfrm.Policy) bool {
		return tagOf(now.Lifetime) != 0 || tagOf(c.Lifetime).has(tagPresumed) && now.Added == c.Added
	})
}

func (c deleteUnchanged) apply(k Kernel) error {
	return k.DeletePolicyIf(c.Key, func(now xfrm.Policy) bool { return now.Added == c.Added && slices.Equal(now.Templates, c.Templates) })
}

func (c limitSA) apply(k Kernel) error {
	if err := k.SetLifetime(c.SAID, c.lifetime); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return nil
}

func (c put) String() string             { return "put " + describe(c.Key) }
func (c deletePolicy) String() string    { return describe(c.Key) }
func (c deleteStale) String() string     { return describe(c.Key) }
func (c deleteUnchanged) String() string { return describe(c.Key) }
func (c deleteSA) String() string        { return "SA " + c.SAID.String() }
func (c limitSA) String() string         { return "limit SA " + c.SAID.String() }

func describe(key xfrm.Key) string {
	kind := map[uint32]string{0: "policy", bridgeUser: "bridge", guardUser: "guard"}[key.User]
	return kind + " " + key.String()
}

// A plan is a sequence of changes for each tunnel. A change relies on those before it in its sequence.
type plan [][]change

func (p *plan) add(changes ...change) {
	if len(changes) > 0 {
		*p = append(*p, changes)
	}
}

// apply ends a sequence at its first failure, and goes on with the others.
func (p plan) apply(k Kernel) error { return p.applyNoting(k, func(int, []change) {}) }

// applyNoting is apply, and tells failed of each sequence that it has ended, with the changes that were not made.
func (p plan) applyNoting(k Kernel, failed func(sequence int, undone []change)) error {
	const reported = 3
	var errs []error
	for i, sequence := range p {
		for at, c := range sequence {
			if err := c.apply(k); err != nil {
				errs = append(errs, err)
				failed(i, sequence[at:])
				break
			}
		}
	}
	if len(errs) > reported {
		errs = append(errs[:reported], fmt.Errorf("and %d more", len(errs)-reported))
	}
	return errors.Join(errs...)
}

func deletePolicies(policies ...*xfrm.Policy) []change {
	var changes []change
	for _, p := range policies {
		changes = append(changes, deletePolicy{p.Key})
	}
	return changes
}

func deleteStales(policies ...*xfrm.Policy) []change {
	var changes []change
	for _, p := range policies {
		changes = append(changes, deleteStale{*p})
	}
	return changes
}

func deleteUnchangedAll(policies []xfrm.Policy) []change {
	var changes []change
	for _, p := range policies {
		changes = append(changes, deleteUnchanged{p})
	}
	return changes
}

func deleteSAs(lists ...[]xfrm.SA) []change {
	var changes []change
	for _, sas := range lists {
		for _, sa := range sas {
			changes = append(changes, deleteSA{sa.SAID})
		}
	}
	return changes
}

// A clock turns --keep-for into the kernel's limits, which count from an object's creation.
type clock struct {
	now     time.Time
	keepFor time.Duration
	// lifetime is the one that the tunnel at hand was negotiated with, in seconds, or zero.
	lifetime uint64
}

// within is the clock for a tunnel whose SAs have that lifetime.
func (c clock) within(lifetime uint64) clock {
	c.lifetime = lifetime
	return c
}

// limit is an SA's lifetime once its pluto has gone. A limit that it already has stands, and none is beyond the SA's own lifetime.
func (c clock) limit(sa xfrm.SA) xfrm.Lifetime {
	l := sa.Lifetime
	if l.HardAdd == 0 {
		l.HardAdd = uint64(max(0, c.now.Unix()-int64(sa.Added)) + int64(max(1, c.keepFor.Seconds())))
	}
	if c.lifetime != 0 {
		l.HardAdd = min(l.HardAdd, c.lifetime)
	}
	return l
}

// bridgeSeconds is how long a bridge over that SA may live: a little less, since a bridge without its SA is a black hole.
func (c clock) bridgeSeconds(sa xfrm.SA) uint64 {
	const margin = 2
	return uint64(max(1, int64(sa.Added+c.limit(sa).HardAdd)-c.now.Unix()-margin))
}
