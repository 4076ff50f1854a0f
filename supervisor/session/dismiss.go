package session

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// This file has a request that ends a peer's tunnels end its bridges too, and finds out who each tunnel's peer is while a pluto can tell.

// Dismiss ends the peer's bridges, with or without a pluto. It returns what to tell the client, which is nothing if there were none.
func Dismiss(config Config, d whack.Dismissal) (reply whack.Reply, ended bool, err error) {
	result, err := config.Store.Keeper.Dismiss(d)
	if err != nil {
		return "", false, fmt.Errorf("the peer's old SAs may still be in the kernel: %w: try again", err)
	}
	for _, tunnel := range result.Ended {
		config.Log.Info("a client has ended a peer's bridged tunnel", "connection", tunnel.Name, "peer", tunnel.Peer.String())
		reply += whack.Line(whack.CodeLog, fmt.Sprintf("pluto-supervisor: ended the bridged tunnel of %q with %v", status.Text(tunnel.Name), tunnel.Peer))
	}
	for _, tunnel := range result.Unknown {
		const remedy = `pluto-supervisor: left the bridged tunnel of %q with %v, whose identity is not known: "ipsec whack --crash %[2]v" ends it`
		reply += whack.Line(whack.CodeLog, fmt.Sprintf(remedy, status.Text(tunnel.Name), tunnel.Peer))
	}
	// After --crash pluto calls the peer again. After the others it does so only for a connection that is meant to be up.
	if !d.Addr.IsValid() {
		forgetPeers(config, result.Ended)
	}
	config.Inbox.Retire.Send()
	config.Inbox.poll.Send()
	return reply, len(result.Ended) > 0, nil
}

// forgetPeers keeps this recovery and any later one from calling them.
func forgetPeers(config Config, tunnels []bridge.Peering) {
	for _, tunnel := range tunnels {
		config.Store.Ledger.Update([]string{tunnel.Name}, func(e *intent.Entry) {
			e.Peers = slices.DeleteFunc(slices.Clone(e.Peers), func(peer netip.Addr) bool { return peer == tunnel.Peer })
		})
	}
	config.Inbox.tell(func(news *converge.News) { news.Dismissed = append(news.Dismissed, tunnels...) })
}

// dismiss answers in pluto's place if there is anything to say of bridges, and otherwise leaves the request to the gate.
func (s *Session) dismiss(ctx context.Context, r whack.Request) (whack.Reply, error) {
	ours, ended, err := Dismiss(s.config, r.Dismissal())
	if ours == "" || err != nil || r.Ops.Has(whack.Changes&^whack.Dismissals) {
		return "", err
	}
	plutos, err := s.pluto.Submit(ctx, r)
	if err != nil {
		return "", err
	}
	if ended {
		plutos = plutos.WithoutNoMatch()
	}
	return ours + plutos, nil
}

// endReplacedBridges is for a connection that addconn has replaced, which ends its tunnels on bare pluto. A controller does that too
// when it only declares again what it had. So a tunnel that we can negotiate anew stays until then, as after an edit of its section.
func (s *Session) endReplacedBridges(name string) {
	isReplaced := func(other string) bool { return other == name || whack.Section(other) == name }
	s.config.Store.Keeper.Outdate(isReplaced)
	if slices.ContainsFunc(s.facts.Loaded.MadeOf(name), func(c whack.Connection) bool { return c.Leases }) {
		_, _, err := Dismiss(s.config, whack.Dismissal{Connection: name})
		s.config.Report.KernelError(err)
	}
}

// identifyPeers fills in who the peer of each Child SA is. Pluto is asked only when one has come whose connection doesn't tell.
func (s *Session) identifyPeers(ctx context.Context, states []whack.State) error {
	isNews := func(st whack.State) bool {
		c, _ := s.facts.Loaded.Get(st.Name)
		_, known := s.identities[st.Serial]
		return len(st.SAs) > 0 && !known && (c.PeerID == "" || c.XAuth) && !c.Opportunistic
	}
	if s.protocol.Calibrated() && slices.ContainsFunc(states, isNews) {
		reply, err := s.submit(ctx, whack.TrafficStatus, "")
		if err != nil {
			return err
		}
		listed := whack.ParseIdentities(reply)
		for serial, peer := range listed {
			listed[serial] = cmp.Or(s.identities[serial], peer)
		}
		s.identities = listed
	}
	for i, st := range states {
		c, _ := s.facts.Loaded.Get(st.Name)
		peer := s.identities[st.Serial]
		states[i].Peer = whack.Identity{ID: cmp.Or(peer.ID, c.PeerID), User: peer.User}
	}
	return nil
}
