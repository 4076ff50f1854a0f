package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/session"
)

// This file is the verbs suspend, resume and renew.

// maintenance serves one of them at a time, but for a renewal's wait.
type maintenance struct {
	mu     sync.Mutex
	orders *orders
	host   host
}

// suspend stores the wish first. So if pluto dies or can't start, the next one goes by it.
func (m *maintenance) suspend(ctx context.Context, name string) (status.Maintained, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	shared := m.orders.shared
	entries, err := m.store(name, true)
	if err != nil {
		return status.Maintained{}, err
	}
	shared.Report.Note(name, status.EventSuspended, "")
	shared.Report.KernelError(shared.Store.Guard())
	// Whatever comes of this, a pluto that has the connection is told to delete it.
	_ = m.tellPluto(context.WithoutCancel(ctx), func(ctx context.Context, turn session.Turn) error { return turn.Unload(ctx, name) })
	shared.Report.KernelError(shared.Store.Keeper.Release([]string{name}, false))
	shared.Store.Ledger.Update(namesOf(entries), func(e *intent.Entry) { e.Peers = nil })
	shared.Report.Publish()
	return status.Maintained{Name: status.Text(name), Done: status.EventSuspended, EndsWithBoot: m.host.lasting == nil}, nil
}

func (m *maintenance) resume(ctx context.Context, name string) (status.Maintained, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	shared := m.orders.shared
	wasSuspended := shared.Store.Ledger.IsSuspended(name)
	if _, err := m.store(name, false); err != nil || !wasSuspended {
		return status.Maintained{Name: status.Text(name), Done: status.EventResumed, Unchanged: true}, err
	}
	shared.Report.Note(name, status.EventResumed, "")
	var refusal error
	// A pluto that starts later gets the connection like any other.
	_ = m.tellPluto(context.WithoutCancel(ctx), func(ctx context.Context, turn session.Turn) (err error) {
		refusal, err = turn.LoadAgain(ctx, name)
		return err
	})
	shared.Report.Publish()
	if refusal != nil {
		return status.Maintained{}, fmt.Errorf("connection %q is no longer suspended, but pluto rejects it: %w", name, refusal)
	}
	return status.Maintained{Name: status.Text(name), Done: status.EventResumed}, nil
}

// store changes a suspension in the ledger and the state directory, or in neither.
func (m *maintenance) store(name string, suspended bool) ([]intent.Entry, error) {
	ledger := m.orders.shared.Store.Ledger
	if m.orders.stopping.Load() {
		return nil, errStopping
	}
	entries, err := ledger.TunnelsOf(name)
	if err != nil {
		return nil, err
	}
	save := func() error {
		if err := ledger.EnsureStored(); err != nil || m.host.lasting == nil {
			return err
		}
		return m.host.lasting.Save(ledger)
	}
	undo := ledger.Suspend(entries, suspended)
	if err := save(); err != nil {
		undo()
		_ = save() // if that fails too, the files never had the change
		return nil, fmt.Errorf("nothing is changed, since that could not be stored: make room, and try again: %w", err)
	}
	return entries, nil
}

func namesOf(entries []intent.Entry) (names []string) {
	for _, e := range entries {
		names = append(names, e.Name)
	}
	return names
}

// tellPluto gives work to the next pluto that is ready. It fails if none can start, or if that one ends over the work.
func (m *maintenance) tellPluto(ctx context.Context, work func(context.Context, session.Turn) error) error {
	order := session.Order{Work: work, Done: make(chan error, 1)}
	for {
		if err := m.orders.awaitReady(ctx); err != nil {
			return err
		}
		select {
		case m.orders.shared.Inbox.Orders <- order:
			return <-order.Done
		case <-time.After(time.Second):
		}
	}
}

// renew returns when the connection carries its traffic on new SAs, or has failed to for that long.
func (m *maintenance) renew(ctx context.Context, name string, patience time.Duration) (status.Maintained, error) {
	shared := m.orders.shared
	if _, err := shared.Store.Ledger.TunnelsOf(name); err != nil {
		return status.Maintained{}, err
	}
	if shared.Store.Ledger.IsSuspended(name) {
		return status.Maintained{}, fmt.Errorf(`connection %q is suspended: "pluto-supervisor resume" negotiates it afresh`, name)
	}
	var renewal session.Renewal
	err := m.tellPluto(ctx, func(ctx context.Context, turn session.Turn) error { return turn.Renew(ctx, name, &renewal) })
	if renewal.Names == nil || renewal.Refusal != nil {
		return status.Maintained{}, errors.Join(renewal.Refusal, err)
	}
	// If pluto has ended since, the next one negotiates all afresh.
	if err := m.orders.awaitReady(ctx); err != nil {
		return status.Maintained{}, err
	}

	deadline := time.Now().Add(patience)
	lack := m.lackOf(renewal.Names)
	for lack != "" && time.Now().Before(deadline) && wait.Sleep(ctx, 100*time.Millisecond) {
		lack = m.lackOf(renewal.Names)
	}
	if lack != "" {
		shared.Report.Note(name, status.EventRenewalFailed, lack)
		return status.Maintained{}, fmt.Errorf("there are no new SAs after %v: %s. Pluto keeps trying, and the old SAs serve for as long as the peer keeps them", patience, lack)
	}
	shared.Report.Note(name, status.EventRenewed, "")
	return status.Maintained{Name: status.Text(name), Done: status.EventRenewed, Others: status.Texts(renewal.Others), Restart: renewal.Restart}, nil
}

// lackOf describes the first of the connections that is not up on pluto's own SAs.
func (m *maintenance) lackOf(names []string) string {
	names = status.Texts(names)
	for _, c := range m.orders.shared.Board.Shared().Connections {
		if c.State != status.Up && slices.Contains(names, c.Name) {
			return c.Summary()
		}
	}
	return ""
}
