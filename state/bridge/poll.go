package bridge

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// A Poll is what the kernel and a living pluto have said, and all else that it takes to make sense of that.
// The dump is older than the listing: so pluto was alive, and not on its way out, when a policy was found missing.
type Poll struct {
	Look
	States   []whack.State
	IntentOf func(name string) Intent
	// IsClosed reports whether the intent closes a selector, whatever tunnels there are.
	IsClosed     func(xfrm.Key) bool
	ClaimTimeout time.Duration
}

// Polled is what follows from a Poll.
type Polled struct {
	Result
	Found Findings
	// Orphans has the names for the selectors whose policies the plan removes because no pluto knows of them.
	Orphans map[xfrm.Key]string
}

// Judge finds out whose everything is, what pluto lacks, and what of all that is kept has no more use.
func Judge(poll Poll) Polled {
	s := poller{Poll: poll, Polled: Polled{Result: poll.begin(), Orphans: map[xfrm.Key]string{}}}
	s.run(poll.States)
	return s.Polled
}

type poller struct {
	Poll
	Polled

	listed map[xfrm.SAID]bool
	owners map[kernel.Flow]string
	// placed has the flows that a connection's own policy uses.
	placed map[kernel.Flow]bool
	sas    map[kernel.Flow][]xfrm.SAID
	terms  map[kernel.Flow]kernel.Terms
	// stripped has the SAs whose policy another process has removed.
	stripped map[xfrm.SAID]bool
	// established has the connections for which pluto lists SAs.
	established map[string]bool
}

func (s *poller) run(states []whack.State) {
	s.Found.Connections, s.Found.Removed = map[string]*Observation{}, map[string]bool{}
	s.Found.Bridged = map[string][]netip.Addr{}
	s.listed, s.owners, s.sas = map[xfrm.SAID]bool{}, map[kernel.Flow]string{}, map[kernel.Flow][]xfrm.SAID{}
	s.established, s.stripped = map[string]bool{}, map[xfrm.SAID]bool{}
	s.terms = map[kernel.Flow]kernel.Terms{}
	for _, st := range states {
		s.state(st)
	}
	s.findMissingSAs(states)
	s.Found.Crossings = s.crossings(states)
	s.Snap.Listed, s.Snap.Foreign = s.listed, map[xfrm.SAID]bool{}
	for id, sa := range s.View.SAs {
		if !s.listed[id] && kernel.TagOf(sa.Lifetime) == 0 {
			s.Snap.Foreign[id] = true
		}
	}
	for key := range s.Snap.Selectors {
		s.View.Selector(key)
	}
	s.placed = s.placedFlows()
	for _, at := range s.View.Selectors {
		s.selector(at)
		if record, recorded := s.Snap.Selectors[at.Key]; recorded {
			record.Carries = at.Bridge != nil || at.Live != nil && kernel.IsTunnel(*at.Live)
			s.Snap.Selectors[at.Key] = record
		}
	}
	s.findTunnelsWithoutPolicy(states)
	for id, record := range s.Snap.Kept {
		if k := s.View.Kept[id]; k != nil && len(k.Selectors) > 0 {
			s.judge(k, record)
		} else if k != nil {
			s.judgeDraining(k, record)
		}
	}
}

// findMissingSAs passes over a Child SA that a newer one has replaced. Pluto lists that until it would have expired, and nobody misses it.
func (s *poller) findMissingSAs(states []whack.State) {
	for _, st := range states {
		for _, id := range st.SAs {
			withItsPeer := func(up Peering) bool { return up.Peer == st.SAs[0].Dst }
			if s.View.Has(id) || !st.OwnsPolicy && slices.ContainsFunc(s.observe(st.Name).Peers, withItsPeer) {
				continue
			}
			s.Found.Drift = append(s.Found.Drift, Drift{Name: st.Name, Kind: "sa", Missing: id.String()})
		}
	}
}

// findTunnelsWithoutPolicy finds the Child SAs that no packet can leave on, or come in on.
func (s *poller) findTunnelsWithoutPolicy(states []whack.State) {
	admitted := map[uint32]bool{} // by reqid
	for _, policies := range s.View.Inbound {
		for _, in := range policies {
			for _, template := range in.Templates {
				admitted[template.Reqid] = admitted[template.Reqid] || in.Dir == xfrm.In
			}
		}
	}
	inUse, tunnelled := map[kernel.Flow]bool{}, map[string]bool{}
	for _, at := range s.View.Selectors {
		if at.Live == nil || !kernel.IsTunnel(*at.Live) {
			continue
		}
		for _, f := range kernel.FlowsOf(*at.Live) {
			inUse[f] = true
		}
		// Connections that share a selector have one policy between them, whoever's tunnel that is.
		for _, c := range s.Loaded.At(at.Key) {
			tunnelled[c.Name] = true
		}
	}

	for _, st := range states {
		if len(st.SAs) == 0 || !s.View.Has(st.SAs[0]) || s.Closing[st.SAs[0].SPI] {
			continue
		}
		out := s.View.SAs[st.SAs[0]]
		c, _ := s.Loaded.Get(st.Name)
		// A labelled connection has one policy for all its Child SAs, and one instance of a template may take another's.
		hasPolicyOfItsOwn := st.OwnsPolicy && !c.Labelled && !c.Template()
		displaced := hasPolicyOfItsOwn && !inUse[kernel.FlowOf(out)] && !tunnelled[st.Name]
		// Libreswan 4 puts only the outbound policy again when it replaces the SAs that a flush has taken.
		deaf := st.OwnsPolicy && !c.Labelled && inUse[kernel.FlowOf(out)] && !admitted[out.Reqid]
		missing := "the outbound policy for "
		if deaf {
			missing = "the inbound policy for "
		} else if !displaced && s.observe(st.Name).Policy && !s.stripped[out.SAID] {
			continue
		}
		s.Found.Drift = append(s.Found.Drift, Drift{Name: st.Name, Kind: "policy", Missing: fmt.Sprint(missing, out.SAID)})
		s.Found.Removed[st.Name] = s.Found.Removed[st.Name] || displaced || deaf
	}
}

func (s *poller) observe(name string) *Observation {
	if s.Found.Connections[name] == nil {
		s.Found.Connections[name] = &Observation{Tunnels: map[netip.Addr]Tunnel{}}
	}
	return s.Found.Connections[name]
}

func (s *poller) state(st whack.State) {
	if len(st.SAs) == 0 {
		return
	}
	s.established[st.Name] = true
	o, whole := s.observe(st.Name), true
	for _, id := range st.SAs {
		s.listed[id] = true
		whole = whole && s.View.Has(id)
	}
	out, ok := s.View.SAs[st.SAs[0]]
	if !ok {
		return
	}
	for _, id := range st.SAs {
		if sa := s.View.SAs[id]; sa.Proto == out.Proto {
			o.Usage = append(o.Usage, Usage{sa.SPI, sa.Dst != out.Dst, sa.Bytes})
		}
	}
	s.owners[kernel.FlowOf(out)], s.sas[kernel.FlowOf(out)] = st.Name, append(s.sas[kernel.FlowOf(out)], st.SAs...)
	c, _ := s.Loaded.Get(st.Name)
	s.terms[kernel.FlowOf(out)] = kernel.Terms{Peer: st.Peer, Lifetime: uint64(c.Lifetime.Seconds())}
	if !whole || s.Closing[out.SPI] {
		return
	}
	role := Role("")
	if strings.HasSuffix(st.Phase, "QUICK_R2") { // IKEv1 logs no role, and has it in the name of the state
		role = Responder
	}
	if hint, ok := s.Hints[out.SPI]; ok {
		role = Responder
		if hint.Initiator {
			role = Initiator
		}
	}
	if st.OwnsPolicy {
		o.Tunnels[out.Dst] = Tunnel{Answered: role == Responder}
	}
	// SAs of both roles mean that the two ends crossed, and that neither can count on the other to wait.
	if len(o.Peers) > 0 && o.Role != role {
		role = ""
	}
	o.Role = role
	const natTPort = 4500
	if out.DstPort != 0 && role != Initiator && (c.Template() || out.DstPort != natTPort) {
		o.BehindNAT = true
	}
	if !slices.Contains(o.Peers, Peering{st.Name, out.Src, out.Dst}) {
		o.Peers = append(o.Peers, Peering{st.Name, out.Src, out.Dst})
	}
}
