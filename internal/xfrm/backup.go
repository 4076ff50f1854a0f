package xfrm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// sequenceJump is how far a restored SA's outbound sequence number moves ahead. It must exceed what the SA
// sent between Save and the flush (this is 26 s at ten million packets a second), since with GCM a number
// used twice gives the key away, and stay far below 2^32, where the peer loses track of extended numbers.
const sequenceJump = 1 << 28

// ErrKeysBlanked means that the kernel hides SAs' keys, so that they can't be put back.
var ErrKeysBlanked = errors.New("the kernel blanks SA keys (lockdown=confidentiality)")

// A Backup is every SA, with its keys, and every policy. It is never written anywhere, and serves one Restore.
type Backup struct {
	sas []savedSA
	// Policies are those that Restore puts back.
	Policies []Policy
}

type savedSA struct {
	id    SAID
	head  wireSA
	attrs []netlink.Attribute
}

// Save reads the whole of the kernel's state.
func (k *Kernel) Save() (*Backup, error) {
	policies, policyErr := list(k, msgGetPolicy, parsePolicy)
	sas, saErr := list(k, msgGetSA, parseSaved)
	return &Backup{sas: sas, Policies: policies}, errors.Join(policyErr, saErr)
}

func parseSaved(data []byte) (savedSA, bool, error) {
	head, attrs, splitErr := split[wireSA](bytes.Clone(data))
	sa, mature, err := parseSA(data)
	return savedSA{sa.SAID, head, attrs}, mature, errors.Join(splitErr, err)
}

// Wipe overwrites the keys.
func (b *Backup) Wipe() {
	for _, sa := range b.sas {
		for _, attr := range sa.attrs {
			clear(attr.Data)
		}
	}
	b.sas = nil
}

// Restore puts a backup back after a flush: first what blocks, then the SAs, then what uses them.
// It does all that it can, and reports the rest.
func (k *Kernel) Restore(b *Backup) error {
	defer b.Wipe()
	var errs []error
	putPolicies := func(block bool) {
		for _, p := range slices.Backward(b.Policies) {
			if p.Block == block {
				errs = append(errs, k.Put(p))
			}
		}
	}
	putPolicies(true)
	for _, sa := range slices.Backward(b.sas) {
		if err := k.change(msgNewSA, sa.marshal); err != nil && !errors.Is(err, unix.EEXIST) {
			errs = append(errs, fmt.Errorf("restoring SA %v: %w", sa.id, err))
		}
	}
	putPolicies(false)
	return errors.Join(errs...)
}

// marshal encodes the SA with its sequence number moved on, and with what remains of its time limit.
func (sa savedSA) marshal() ([]byte, error) {
	const dirIn, flagESN = 1, 128
	inbound := slices.ContainsFunc(sa.attrs, func(a netlink.Attribute) bool {
		return a.Type == attrSADir && bytes.Equal(a.Data, []byte{dirIn})
	})
	for _, attr := range sa.attrs {
		var err error
		switch {
		case blanked(attr):
			err = ErrKeysBlanked
		case inbound:
		case attr.Type == attrReplay && len(attr.Data) >= 4:
			err = jump(attr.Data[:4], nil)
		case attr.Type == attrReplayESN && len(attr.Data) >= 16 && sa.head.Flags&flagESN != 0:
			err = jump(attr.Data[4:8], attr.Data[12:16])
		case attr.Type == attrReplayESN && len(attr.Data) >= 8:
			err = jump(attr.Data[4:8], nil)
		}
		if err != nil {
			return nil, err
		}
	}
	if limit := sa.head.Lifetime.HardAdd; limit != 0 {
		sa.head.Lifetime.HardAdd = uint64(max(1, int64(sa.head.Usage.Added+limit)-time.Now().Unix()))
	}
	return join(sa.head, sa.attrs)
}

func jump(low, high []byte) error {
	sum := uint64(binary.NativeEndian.Uint32(low)) + sequenceJump
	if sum > math.MaxUint32 {
		if high == nil {
			return errors.New("it has too few sequence numbers left")
		}
		binary.NativeEndian.PutUint32(high, binary.NativeEndian.Uint32(high)+1)
	}
	binary.NativeEndian.PutUint32(low, uint32(sum))
	return nil
}

// blanked reports whether attr is an algorithm whose key is all zeros.
func blanked(attr netlink.Attribute) bool {
	start, ok := map[uint16]int{attrAuth: 68, attrCrypt: 68, attrAuthTrunc: 72, attrAEAD: 72}[attr.Type]
	return ok && len(attr.Data) > start && len(bytes.TrimLeft(attr.Data[start:], "\x00")) == 0
}
