package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A debouncer reports a change once it has held for two looks in a row.
type debouncer struct {
	acted, last string
}

func (d *debouncer) settled(now string) bool {
	due := now == d.last && now != d.acted
	if d.last = now; due {
		d.acted = now
	}
	return due
}

// inputs are the stamps of what pluto reads when it starts, taken just before.
type inputs struct {
	secrets   libreswan.Tree
	stamp     string
	addresses string
}

func addressStamp() string {
	addrs, _ := xfrm.Addresses() // a failure looks like a change, and --listen does no harm
	return fmt.Sprint(slices.DeleteFunc(addrs, netip.Addr.IsLoopback))
}

// watchFiles looks once a second for changed secrets, addresses and programs.
func (l *life) watchFiles(ctx context.Context) {
	secrets, addresses := debouncer{acted: l.inputs.stamp}, debouncer{acted: l.inputs.addresses}
	moved := newNudge()
	if l.WatchAddresses {
		if err := xfrm.WatchAddresses(ctx, moved.send); err != nil {
			l.problem(health.ProblemKernel, err)
		}
		moved.send()
	}
	tell := func(op whack.Op, why string) {
		l.Log.Info(why, "request", op.String())
		_ = l.gate.Exclusive(ctx, func() error { // the next pluto reads everything anyway
			_, err := l.client.Submit(ctx, l.client.Protocol.Request(op, "", ""))
			return err
		})
		l.rosterStale.Store(true)
		l.resurvey.send()
	}
	for sleep(ctx, untilPulse(time.Second)) {
		if l.WatchSecrets && secrets.settled(l.inputs.secrets.Stamp()) {
			tell(whack.RereadSecrets, "the secrets have changed")
		}
		if l.WatchAddresses && (len(moved) > 0 || addresses.last != addresses.acted) {
			if moved.clear(); addresses.settled(addressStamp()) && !l.ledger.Globals().Deaf {
				tell(whack.Listen, "the local addresses have changed")
			}
		}
		if l.Install.Stamp() != l.build.stamp {
			l.problem(health.ProblemUpgrade, errUpgraded)
		}
		l.checkWritable()
		if names := l.untidy.take(); len(names) > 0 {
			l.tidyLedger(ctx, names)
		}
	}
}

var errUpgraded = errors.New(`Libreswan's programs have changed since pluto started: run "pluto-supervisor restart", which keeps the traffic`) //nolint:staticcheck // a name

func (s *supervisor) checkWritable() {
	err := errors.Join(s.ledger.WriteError(), s.keeper.SaveError())
	if err != nil {
		err = fmt.Errorf("connections will outlive pluto but not the supervisor, because its state can't be written: %w: make room in %s", err, s.Dir.State())
	}
	s.problem(health.ProblemUnwritable, err)
}
