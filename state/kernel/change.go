package kernel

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

// A Change is one request to the kernel.
type Change interface {
	fmt.Stringer
	apply(k Kernel) error
	enter(e *edits)
}

type (
	Put          struct{ xfrm.Policy }
	DeletePolicy struct{ xfrm.Key }
	// DeleteStale is for a dead pluto's policy, which the living one may replace at any moment.
	DeleteStale struct{ xfrm.Policy }
	// deleteUnchanged is for such a policy that has no tag.
	deleteUnchanged struct{ xfrm.Policy }
	DeleteSA        struct{ xfrm.SAID }
	LimitSA         struct {
		xfrm.SAID
		Lifetime xfrm.Lifetime
	}
)

func (c Put) apply(k Kernel) error          { return k.Put(c.Policy) }
func (c DeletePolicy) apply(k Kernel) error { return k.DeletePolicy(c.Key) }
func (c DeleteSA) apply(k Kernel) error     { return k.DeleteSA(c.SAID) }

func (c DeleteStale) apply(k Kernel) error {
	return k.DeletePolicyIf(c.Key, func(now xfrm.Policy) bool {
		return TagOf(now.Lifetime) != 0 || TagOf(c.Lifetime).Has(TagAdopted) && now.Added == c.Added
	})
}

func (c deleteUnchanged) apply(k Kernel) error {
	return k.DeletePolicyIf(c.Key, func(now xfrm.Policy) bool { return now.Added == c.Added && slices.Equal(now.Templates, c.Templates) })
}

func (c LimitSA) apply(k Kernel) error {
	if err := k.SetLifetime(c.SAID, c.Lifetime); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return nil
}

func (c Put) String() string             { return "put " + describe(c.Key) }
func (c DeletePolicy) String() string    { return describe(c.Key) }
func (c DeleteStale) String() string     { return describe(c.Key) }
func (c deleteUnchanged) String() string { return describe(c.Key) }
func (c DeleteSA) String() string        { return "SA " + c.SAID.String() }
func (c LimitSA) String() string         { return "limit SA " + c.SAID.String() }

func describe(key xfrm.Key) string {
	kind := map[uint32]string{0: "policy", BridgeUser: "bridge", GuardUser: "guard"}[key.User]
	return kind + " " + key.String()
}

// A Plan is a sequence of changes for each tunnel. A change relies on those before it in its sequence.
type Plan [][]Change

func (p *Plan) Add(changes ...Change) {
	if len(changes) > 0 {
		*p = append(*p, changes)
	}
}

// Refusals has the changes that were not made, by the number of their sequence in the plan.
type Refusals map[int][]Change

// Apply ends a sequence at its first failure, and goes on with the others.
func (p Plan) Apply(k Kernel) error {
	_, err := p.Try(k)
	return err
}

// Try is apply, and also says what is left undone.
func (p Plan) Try(k Kernel) (Refusals, error) {
	const reported = 3
	var errs []error
	refused := Refusals{}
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

func DeletePolicies(policies ...*xfrm.Policy) []Change {
	var changes []Change
	for _, p := range policies {
		changes = append(changes, DeletePolicy{p.Key})
	}
	return changes
}

func DeleteStales(policies ...*xfrm.Policy) []Change {
	var changes []Change
	for _, p := range policies {
		changes = append(changes, DeleteStale{*p})
	}
	return changes
}

func DeleteUnchangedAll(policies []xfrm.Policy) []Change {
	var changes []Change
	for _, p := range policies {
		changes = append(changes, deleteUnchanged{p})
	}
	return changes
}

func DeleteSAs(lists ...[]xfrm.SA) []Change {
	var changes []Change
	for _, sas := range lists {
		for _, sa := range sas {
			changes = append(changes, DeleteSA{sa.SAID})
		}
	}
	return changes
}
