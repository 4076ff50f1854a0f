package state

import (
	"errors"
	"fmt"
	"slices"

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

// refusals has the changes that were not made, by the number of their sequence in the plan.
type refusals map[int][]change

// apply ends a sequence at its first failure, and goes on with the others.
func (p plan) apply(k Kernel) error {
	_, err := p.try(k)
	return err
}

// try is apply, and also says what is left undone.
func (p plan) try(k Kernel) (refusals, error) {
	const reported = 3
	var errs []error
	refused := refusals{}
	for i, sequence := range p {
		for at, c := range sequence {
			if err := c.apply(k); err != nil {
				errs = append(errs, err)
				refused[i] = sequence[at:]
				break
			}
		}
	}
	if len(errs) > reported {
		errs = append(errs[:reported], fmt.Errorf("and %d more", len(errs)-reported))
	}
	return refused, errors.Join(errs...)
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
