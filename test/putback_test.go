package test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/test/lab"
)

// These scenarios are about what the real kernel makes of our changes to an SA.

var plantedSA = xfrm.SAID{Dst: netip.MustParseAddr("192.0.2.2"), SPI: 0x7701, Proto: unix.IPPROTO_ESP}

const (
	plantedKey = "aead 'rfc4106(gcm(aes))' 0x1111111111111111111111111111111111111111 128"
	plantSA    = "ip xfrm state add src 192.0.2.1 dst 192.0.2.2 proto esp spi 0x7701 reqid 7 mode tunnel " + plantedKey
)

func (g *gateway) openKernel() (kernel *xfrm.Kernel) {
	g.t.Helper()
	lab.Must(g.t, g.Do(func() (err error) {
		kernel, err = xfrm.Open()
		return err
	}))
	g.t.Cleanup(func() { kernel.Close() })
	return kernel
}

// makeLarval deletes the planted SA and reserves its SPI, in one system call. That is what a packet does which meets the gap.
func makeLarval() error {
	const deleteSA, allocateSPI = 0x11, 0x16
	id := make([]byte, 24) // a struct xfrm_usersa_id
	copy(id, plantedSA.Dst.AsSlice())
	binary.BigEndian.PutUint32(id[16:], plantedSA.SPI)
	binary.NativeEndian.PutUint16(id[20:], unix.AF_INET)
	id[22] = plantedSA.Proto
	reservation := make([]byte, 232) // a struct xfrm_userspi_info
	copy(reservation[56:], plantedSA.Dst.AsSlice())
	reservation[76] = plantedSA.Proto
	binary.NativeEndian.PutUint16(reservation[212:], unix.AF_INET)
	binary.NativeEndian.PutUint32(reservation[224:], plantedSA.SPI)
	binary.NativeEndian.PutUint32(reservation[228:], plantedSA.SPI)

	conn, err := netlink.Dial(unix.NETLINK_XFRM, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: deleteSA, Flags: netlink.Request}, Data: id},
		{Header: netlink.Header{Type: allocateSPI, Flags: netlink.Request}, Data: reservation},
	})
	if err == nil {
		_, err = conn.Receive()
	}
	return err
}

func TestANewLimitNeverBringsBackADeletedSA(t *testing.T) {
	longOnly(t)
	t.Parallel()
	g := alone(t, lab.V5)
	kernel := g.openKernel()
	// The deletion must fall between the reading of the SA and its update, so there are rounds until it often has.
	for overtaken, round := 0, 0; overtaken < 5; round++ {
		if round == 200 {
			t.Fatalf("only %d deletions have overtaken an update", overtaken)
		}
		g.Shell(plantSA)
		deleted, noteDeletion := context.WithCancel(t.Context())
		var limiting sync.WaitGroup
		limiting.Go(func() {
			for last := false; !last; {
				last = deleted.Err() != nil
				if err := kernel.SetLifetime(plantedSA, xfrm.Unlimited); err != nil && !errors.Is(err, unix.ESRCH) {
					t.Error(err)
					return
				}
			}
		})
		err := g.Do(makeLarval)
		noteDeletion()
		limiting.Wait()
		lab.Must(t, err)
		left := g.Shell("ip xfrm state; ip xfrm state flush")
		if wantNoText(t, left, "aead"); t.Failed() {
			return
		}
		if left == "" { // only an update takes the larval SA away
			overtaken++
		}
	}
}

func TestAnSAThatIsPutBackKeepsItsCountsAndLimits(t *testing.T) {
	longOnly(t)
	t.Parallel()
	p := newPair(t, lab.V5)
	p.a.Shell(plantSA + " limit byte-hard 900000 limit time-soft 3000 limit time-hard 3600\n" +
		"ip xfrm policy add src 10.1.0.0/16 dst 10.2.0.0/16 dir out tmpl src 192.0.2.1 dst 192.0.2.2 proto esp reqid 7 mode tunnel")
	kernel := p.a.openKernel()
	read := func() xfrm.SA {
		dump, err := kernel.Dump()
		if err != nil || len(dump.SAs) != 1 {
			t.Fatalf("have %+v, %v", dump.SAs, err)
		}
		return dump.SAs[0]
	}
	flow := p.Flow(p.a.Client(0), p.b.Client(0), rate)
	lab.Eventually(t, func() error {
		if sent := read().Packets; sent < 2*rate { // by then a new SA would have another time of creation
			return fmt.Errorf("the SA has sent %d packets", sent)
		}
		return nil
	})
	flow.Pause(true)
	p.a.Shell("ip xfrm policy flush")
	before := read()

	lab.Must(t, kernel.SetLifetime(plantedSA, before.Lifetime))
	if now := read(); now != before {
		t.Errorf("after an update, have %#v; want %#v", now, before)
	}

	backup, err := kernel.Save()
	lab.Must(t, err)
	p.a.Shell("ip xfrm state flush")
	lab.Must(t, kernel.Restore(backup))
	if now := read(); now != before {
		t.Errorf("after a restore, have %#v; want %#v", now, before)
	}

	var deleteErr error
	lab.Must(t, p.a.Do(func() error {
		asItWas := func(sa xfrm.SA) (xfrm.Terms, bool) { return xfrm.Terms{Lifetime: sa.Lifetime}, true }
		return kernel.Spare(asItWas, func() { deleteErr = kernel.DeleteSA(plantedSA) })
	}))
	lab.Must(t, deleteErr)
	if now := read(); now != before {
		t.Errorf("after a deletion, have %#v; want %#v", now, before)
	}
}
