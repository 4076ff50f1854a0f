package session

import (
	"fmt"
	"slices"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// This file opens what an edit has left closed. That needs no pluto.

// Open is for the verb of that name. It leaves alone what a connection of that name has now.
func Open(config Config, name string) (status.Opened, error) {
	ledger := config.Store.Ledger
	if len(ledger.ClosedOf(name)) == 0 {
		return status.Opened{}, nothingToOpen(name, ledger.Reach(name))
	}
	opened, err := config.Store.Open(name)
	config.Report.KernelError(err)
	result := config.Report.Opened(opened)
	if err != nil {
		return result, fmt.Errorf("the kernel has refused to open %q, which is tried again each second: %w", name, err)
	}
	return result, nil
}

func nothingToOpen(name string, reached []intent.Entry) error {
	switch {
	case slices.ContainsFunc(reached, intent.Entry.Closes):
		return fmt.Errorf(`connection %q is still there, and its traffic is closed for that: to let it pass in the clear, `+
			`remove its section, run %s and open it then, or have "ipsec whack --delete" end it for now`, name, status.Command("reload", status.OwnUnit()))
	case slices.ContainsFunc(reached, func(e intent.Entry) bool { return !e.Deleted }):
		return fmt.Errorf(`nothing of connection %q is left closed: "pluto-supervisor status" lists what is`, name)
	}
	return fmt.Errorf(`nothing is left closed under the name %q: "pluto-supervisor status" lists what is, with the names`, name)
}

// DeleteClosed answers a client's delete of a name that is only left closed, and is empty for any other request.
// Pluto would say that it has no such connection, and fail a request that has had its effect.
func DeleteClosed(config Config, r whack.Request) (reply whack.Reply, err error) {
	ledger := config.Store.Ledger
	if r.Ops&^whack.Async != whack.Delete || len(ledger.Reach(r.Name)) > 0 || len(ledger.ClosedOf(r.Name)) == 0 {
		return "", nil
	}
	opened, err := Open(config, r.Name)
	if err != nil {
		return "", err
	}
	for _, line := range Some(opened.Lines()) {
		reply += whack.Line(whack.CodeLog, "pluto-supervisor: opened what was left closed of "+line)
	}
	return reply, nil
}
