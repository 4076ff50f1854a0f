package xfrm

import (
	"errors"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// DeletePolicyIf removes the policy with that key, if it is still the one that is meant.
//
// The kernel has no conditional delete, and a replacement even inherits the index. So this looks first; and since the policy
// can be replaced between the look and the delete, it hears from the kernel which one went, and puts a wrong one back.
func (k *Kernel) DeletePolicyIf(key Key, meant func(Policy) bool) error {
	return deletionError(key, k.deletePolicyIf(key, meant))
}

func (k *Kernel) deletePolicyIf(key Key, meant func(Policy) bool) error {
	present, err := k.getPolicy(key)
	if err != nil || !meant(present) {
		return err
	}
	witness, err := dial(groupPolicies)
	if err != nil {
		return err
	}
	defer witness.Close()
	ack, err := k.deletePolicy(present)
	if err != nil {
		return err
	}
	deleted, err := awaitDeleted(witness, ack)
	if err != nil || meant(deleted) {
		return err
	}
	if err := k.change(msgNewPolicy, deleted.marshal); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// awaitDeleted finds the broadcast of a deletion, which the kernel sends before its acknowledgement.
func awaitDeleted(witness *netlink.Conn, ack netlink.Header) (Policy, error) {
	if err := witness.SetReadDeadline(time.Now().Add(5 * time.Second)); err != nil {
		return Policy{}, err
	}
	for {
		messages, err := witness.Receive()
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return Policy{}, err
		}
		for _, message := range messages {
			if h := message.Header; h.Type == msgDelPolicy && h.PID == ack.PID && h.Sequence == ack.Sequence {
				return parseDeleted(message.Data)
			}
		}
	}
}
