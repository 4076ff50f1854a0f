package test

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/test/lab"
)

// A policy that pluto replaces before or during our delete of its predecessor stays, to the letter.
func TestAReplacedPolicyIsNotDeleted(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	const (
		put         = "ip xfrm policy update src 10.2.0.0/24 dst 10.1.0.0/24 dir fwd mark 5 mask 0xf if_id 3 "
		stale       = put + "priority 1 action block"
		replacement = put + "priority 2 tmpl src 192.0.2.2 dst 192.0.2.1 proto esp reqid 16389 mode tunnel"
	)
	g := alone(t, lab.V5)
	var kernel *xfrm.Kernel
	lab.Must(t, g.Do(func() (err error) {
		kernel, err = xfrm.Open()
		return err
	}))
	defer kernel.Close()
	g.Shell(replacement)
	want := g.Kernel().String()
	dump, err := kernel.Dump()
	lab.Must(t, err)
	deleteBlock := func(meanwhile func() error) string {
		var meanwhileErr error
		err := g.Do(func() error {
			return kernel.DeletePolicyIf(dump.Policies[0].Key, func(p xfrm.Policy) bool {
				if p.Block {
					meanwhileErr = meanwhile()
				}
				return p.Block
			})
		})
		lab.Must(t, errors.Join(err, meanwhileErr))
		return g.Kernel().String()
	}
	nothing := func() error { return nil }

	if have := deleteBlock(nothing); have != want {
		t.Errorf("replaced before the look, there is %q; want %q", have, want)
	}
	g.Shell(stale)
	if have := deleteBlock(func() error { return kernel.Put(dump.Policies[0]) }); have != want {
		t.Errorf("replaced after the look, there is %q; want %q", have, want)
	}
	g.Shell(stale)
	if have := deleteBlock(nothing) + deleteBlock(nothing); have != "" {
		t.Errorf("not replaced, there is %q", have)
	}
}

// The kernel has an explanation for this refusal, which must not cost us the errno.
func TestARefusalKeepsItsErrno(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V5)
	g.Shell("ip xfrm policy add src 10.2.0.0/24 dst 10.1.0.0/24 dir out action block")
	lab.Must(t, g.Do(func() error {
		kernel, err := xfrm.Open()
		if err != nil {
			return err
		}
		defer kernel.Close()
		dump, err := kernel.Dump()
		if err != nil {
			return err
		}
		invalid := dump.Policies[0]
		invalid.Dir = 99
		if err := kernel.Put(invalid); !errors.Is(err, unix.EINVAL) {
			t.Errorf("have %v", err)
		}
		return nil
	}))
}
