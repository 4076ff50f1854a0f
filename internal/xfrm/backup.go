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

// sequenceJump is how far a restored SA's outbound sequence number moves ahead, if the SA may have gone on sending for that long after
// we last read it. It must exceed what the SA sent in that time, since with GCM a number used twice gives the key away.
// It must be no larger than that needs: the jumps of a crash loop add up, and an SA without extended numbers has only 2^32.
func sequenceJump(unseen time.Duration) (uint32, error) {
	const (
		mostPacketsPerSecond = 10_000_000
		least                = 1 << 16
		most                 = 1 << 30 // well below where the peer loses track of extended numbers
	)
	packets := unseen.Seconds() * mostPacketsPerSecond
	if packets > most {
		return 0, fmt.Errorf("it went unseen for %v, so its sequence number can't be told", unseen.Round(time.Second))
	}
	return max(least, uint32(packets)), nil
}

// The reasons why an SA can't be put back.
var (
	// ErrKeysBlanked means that the kernel hides SAs' keys.
	ErrKeysBlanked = errors.New("the kernel blanks SA keys (lockdown=confidentiality)")
	// ErrOffloaded means that the kernel's sequence numbers stand still. A copy would begin again with those, and so use nonces twice.
	ErrOffloaded = errors.New("only the network card knows its sequence numbers (nic-offload=packet)")
)

// A Backup is every SA, with its keys, and every policy. It is never written anywhere, and serves one Restore.
type Backup struct {
	sas []savedSA
	// Policies are those that Restore puts back.
	Policies []Policy
}

type savedSA struct {
	SA
	head  wireSA
	attrs []netlink.Attribute
	// It was read no earlier than seen, and had left the kernel by goneBy, unless that is zero.
	seen, goneBy time.Time
}

// Save reads the whole of the kernel's state.
func (k *Kernel) Save() (*Backup, error) {
	policies, policyErr := list(k, msgGetPolicy, parsePolicy)
	sas, saErr := k.readWithKeys()
	return &Backup{sas: sas, Policies: policies}, errors.Join(policyErr, saErr)
}

func (k *Kernel) readWithKeys() ([]savedSA, error) {
	began := time.Now()
	sas, err := list(k, msgGetSA, parseSaved)
	for i := range sas {
		sas[i].seen = began
	}
	return sas, err
}

// Refresh reads the backup's SAs again while a flush is awaited. The later they were seen, the less their sequence numbers must jump.
func (k *Kernel) Refresh(b *Backup) {
	if present, err := k.readWithKeys(); err == nil { // otherwise the last reading stands
		b.update(present, time.Now())
	}
}

// update takes over a reading of all SAs that ended at now.
func (b *Backup) update(present []savedSA, now time.Time) {
	index := make(map[SAID]int, len(present))
	for i, sa := range present {
		index[sa.SAID] = i
	}
	for i, sa := range b.sas {
		if at, there := index[sa.SAID]; there {
			b.sas[i], present[at] = present[at], sa
		} else if sa.goneBy.IsZero() {
			b.sas[i].goneBy = now
		}
	}
	wipe(present)
}

func parseSaved(data []byte) (savedSA, bool, error) {
	head, attrs, splitErr := split[wireSA](bytes.Clone(data))
	sa, mature, err := parseSA(data)
	return savedSA{SA: sa, head: head, attrs: attrs}, mature, errors.Join(splitErr, err)
}

// Wipe overwrites the keys.
func (b *Backup) Wipe() {
	wipe(b.sas)
	b.sas = nil
}

func wipe(sas []savedSA) {
	for _, sa := range sas {
		for _, attr := range sa.attrs {
			clear(attr.Data)
		}
	}
}

// Restore puts a backup back after a flush: first what blocks, then the SAs, then what uses them.
// It does all that it can, and reports the rest.
func (k *Kernel) Restore(b *Backup) error {
	defer b.Wipe()
	b.update(nil, time.Now()) // the flush is over, so whatever it removed has gone by now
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
			errs = append(errs, fmt.Errorf("restoring SA %v: %w", sa.SAID, err))
		}
	}
	putPolicies(false)
	return errors.Join(errs...)
}

// marshal encodes the SA with its sequence number moved on. Its age and its counts go with it, so its limits end it when they would have.
func (sa savedSA) marshal() ([]byte, error) {
	if sa.Unrestorable != nil {
		return nil, sa.Unrestorable
	}
	const dirIn, flagESN = 1, 128
	inbound := slices.ContainsFunc(sa.attrs, func(a netlink.Attribute) bool {
		return a.Type == attrSADir && bytes.Equal(a.Data, []byte{dirIn})
	})
	ahead, err := sequenceJump(sa.goneBy.Sub(sa.seen))
	if err != nil {
		return nil, err
	}
	for _, attr := range sa.attrs {
		switch {
		case inbound:
		case attr.Type == attrReplay && len(attr.Data) >= 4:
			err = jump(attr.Data[:4], nil, ahead)
		case attr.Type == attrReplayESN && len(attr.Data) >= 16 && sa.head.Flags&flagESN != 0:
			err = jump(attr.Data[4:8], attr.Data[12:16], ahead)
		case attr.Type == attrReplayESN && len(attr.Data) >= 8:
			err = jump(attr.Data[4:8], nil, ahead)
		}
		if err != nil {
			return nil, err
		}
	}
	return join(sa.head, append(slices.Clip(sa.attrs), sa.head.Usage.attribute()))
}

func jump(low, high []byte, ahead uint32) error {
	sum := uint64(binary.NativeEndian.Uint32(low)) + uint64(ahead)
	if sum > math.MaxUint32 {
		if high == nil {
			return errors.New("it has too few sequence numbers left")
		}
		binary.NativeEndian.PutUint32(high, binary.NativeEndian.Uint32(high)+1)
	}
	binary.NativeEndian.PutUint32(low, uint32(sum))
	return nil
}
