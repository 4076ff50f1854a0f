package report

import (
	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/intent"
)

// This file tells of the subnets that an edit of the config has taken from their connections.

// leftovers looks up what happens to the packets of each selector.
func (ps *policies) leftovers(closed []intent.Closed) (all []status.Leftover) {
	for _, c := range closed {
		for _, key := range c.Keys() {
			all = append(all, status.Leftover{Name: status.Text(c.Name), Selector: key.Selector.String(), Traffic: ps.fateOf([]xfrm.Key{key})})
		}
	}
	return all
}

// Opened logs and returns what becomes of traffic that is no longer left closed. Another policy may take it.
func (r *Reporter) Opened(opened []intent.Closed) status.Opened {
	r.KernelError(r.config.Store.Keeper.ReadRules())
	leftovers := indexRules(r.config.Store.Keeper.Rules()).leftovers(opened)
	r.logLeftovers(hclog.Info, "opened what an edit had left closed", leftovers)
	r.Publish()
	return status.Opened{Opened: leftovers}
}

// Lost has a line for each selector.
func Lost(losses []intent.Loss) (all []status.Leftover) {
	for _, loss := range losses {
		fate := status.Cleartext
		if loss.StaysClosed {
			fate = status.Blocked
		}
		for _, selector := range loss.Selectors {
			all = append(all, status.Leftover{Name: status.Text(loss.Name), Selector: selector.String(), Traffic: fate})
		}
	}
	return all
}

// BeforeEdit notes the connections that the next AfterEdit compares with. It comes before a reload, and whenever a pluto ends,
// since the next one may find the config edited. The first note stands, however many plutos it takes until one has loaded it.
func (r *Reporter) BeforeEdit() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.noteEntries()
}

func (r *Reporter) noteEntries() {
	if r.beforeEdit == nil {
		r.beforeEdit = r.config.Store.Ledger.Entries()
	}
}

// AfterEdit logs each subnet that has lost its tunnel.
func (r *Reporter) AfterEdit() {
	r.mu.Lock()
	defer r.mu.Unlock()
	ledger := r.config.Store.Ledger
	byFate := map[status.Traffic][]status.Leftover{}
	for _, lost := range Lost(ledger.Losses(r.beforeEdit, ledger.Entries())) {
		byFate[lost.Traffic] = append(byFate[lost.Traffic], lost)
	}
	r.beforeEdit = nil
	r.logLeftovers(hclog.Warn, "a subnet has lost its tunnel, and its packets are sent in the clear", byFate[status.Cleartext])
	r.logLeftovers(hclog.Warn, "a subnet has lost its tunnel, and its packets are blocked until "+status.OpenCommand("CONNECTION"), byFate[status.Blocked])
}

// logLeftovers counts all but the first few.
func (r *Reporter) logLeftovers(level hclog.Level, message string, leftovers []status.Leftover) {
	const most = 20
	for _, l := range leftovers[:min(len(leftovers), most)] {
		r.config.Log.Log(level, message, "connection", l.Name, "selector", l.Selector, "traffic", string(l.Traffic))
	}
	if len(leftovers) > most {
		r.config.Log.Log(level, message, "more", len(leftovers)-most)
	}
}
