package state

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A Poll is what the kernel and a living pluto have said, and all else that it takes to make sense of that.
// The dump is older than the listing: so pluto was alive, and not on its way out, when a policy was found missing.
type Poll struct {
	Look
	states   []whack.State
	standing func(name string) Standing
	// isClosed reports whether the intent closes a selector, whatever tunnels there are.
	isClosed     func(xfrm.Key) bool
	claimTimeout time.Duration
}

// Polled is what follows from a Poll.
type Polled struct {
	Result
	found Findings
	// orphans has the names for the selectors whose policies the plan removes because no pluto knows of them.
	orphans map[xfrm.Key]string
}

// Judge finds out whose everything is, what pluto lacks, and what of all that is kept has no more use.
func Judge(poll Poll) Polled {
	s := surveyor{Poll: poll, Polled: Polled{Result: poll.begin(), orphans: map[xfrm.Key]string{}}}
	s.run(poll.states)
	return s.Polled
}

type surveyor struct {
	Poll
	Polled

	listed map[xfrm.SAID]bool
	owners map[flow]string
	// placed has the flows that a connection's own policy uses.
	placed map[flow]bool
	sas    map[flow][]xfrm.SAID
	terms  map[flow]terms
	// stripped has the SAs whose policy another process has removed.
	stripped map[xfrm.SAID]bool
	// established has the connections for which pluto lists SAs.
	established map[string]bool
}

func (s *surveyor) run(states []whack.State) {
	s.found.Connections, s.found.Removed = map[string]*Observation{}, map[string]bool{}
	s.listed, s.owners, s.sas = map[xfrm.SAID]bool{}, map[flow]string{}, map[flow][]xfrm.SAID{}
	s.established, s.stripped = map[string]bool{}, map[xfrm.SAID]bool{}
	s.terms = map[flow]terms{}
	for _, st := range states {
		s.state(st)
	}
	s.findMissingSAs(states)
	s.found.Crossings = s.crossings(states)
	s.snap.listed, s.snap.foreign = s.listed, map[xfrm.SAID]bool{}
	for id, sa := range s.view.sas {
		if !s.listed[id] && tagOf(sa.Lifetime) == 0 {
			s.snap.foreign[id] = true
		}
	}
	for key := range s.snap.sites {
		s.view.site(key)
	}
	s.placed = s.placedFlows()
	for _, at := range s.view.sites {
		s.site(at)
		if record, recorded := s.snap.sites[at.key]; recorded {
			record.carries = at.bridge != nil || at.live != nil && isTunnel(*at.live)
			s.snap.sites[at.key] = record
		}
	}
	s.findTunnelsWithoutPolicy(states)
	for id, record := range s.snap.kept {
		if k := s.view.kept[id]; k != nil && len(k.sites) > 0 {
			s.judge(k, record)
		} else if k != nil {
			s.judgeDraining(k, record)
		}
	}
}

// findMissingSAs passes over a Child SA that a newer one has replaced. Pluto lists that until it would have expired, and nobody misses it.
func (s *surveyor) findMissingSAs(states []whack.State) {
	for _, st := range states {
		for _, id := range st.SAs {
			withItsPeer := func(up Peering) bool { return up.Peer == st.SAs[0].Dst }
			if s.view.has(id) || !st.OwnsPolicy && slices.ContainsFunc(s.observe(st.Name).Peers, withItsPeer) {
				continue
			}
			s.found.Drift = append(s.found.Drift, Drift{Name: st.Name, Kind: "sa", Missing: id.String()})
		}
	}
}

// findTunnelsWithoutPolicy finds the Child SAs that no packet can leave on, or come in on.
func (s *surveyor) findTunnelsWithoutPolicy(states []whack.State) {
	admitted := map[uint32]bool{} // by reqid
	for _, policies := range s.view.inbound {
		for _, in := range policies {
			for _, template := range in.Templates {
				admitted[template.Reqid] = admitted[template.Reqid] || in.Dir == xfrm.In
			}
		}
	}
	inUse, tunnelled := map[flow]bool{}, map[string]bool{}
	for _, at := range s.view.sites {
		if at.live == nil || !isTunnel(*at.live) {
			continue
		}
		for _, f := range flowsOf(*at.live) {
			inUse[f] = true
		}
		// Connections that share a selector have one policy between them, whoever's tunnel that is.
		for _, c := range s.roster.at(at.key) {
			tunnelled[c.Name] = true
		}
	}

	for _, st := range states {
		if len(st.SAs) == 0 || !s.view.has(st.SAs[0]) || s.condemned[st.SAs[0].SPI] {
			continue
		}
		out := s.view.sas[st.SAs[0]]
		c, _ := s.roster.Get(st.Name)
		// A labelled connection has one policy for all its Child SAs, and one instance of a template may take another's.
		hasPolicyOfItsOwn := st.OwnsPolicy && !c.Labelled && !c.Template()
		displaced := hasPolicyOfItsOwn && !inUse[flowOf(out)] && !tunnelled[st.Name]
		// Libreswan 4 puts only the outbound policy again when it replaces the SAs that a flush has taken.
		deaf := hasPolicyOfItsOwn && inUse[flowOf(out)] && !admitted[out.Reqid]
		missing := "the outbound policy for "
		if deaf {
			missing = "the inbound policy for "
		} else if !displaced && s.observe(st.Name).Policy && !s.stripped[out.SAID] {
			continue
		}
		s.found.Drift = append(s.found.Drift, Drift{Name: st.Name, Kind: "policy", Missing: fmt.Sprint(missing, out.SAID)})
		s.found.Removed[st.Name] = s.found.Removed[st.Name] || displaced || deaf
	}
}

func (s *surveyor) observe(name string) *Observation {
	if s.found.Connections[name] == nil {
		s.found.Connections[name] = &Observation{Tunnels: map[netip.Addr]Tunnel{}}
	}
	return s.found.Connections[name]
}

func (s *surveyor) state(st whack.State) {
	if len(st.SAs) == 0 {
		return
	}
	s.established[st.Name] = true
	o, whole := s.observe(st.Name), true
	for _, id := range st.SAs {
		s.listed[id] = true
		whole = whole && s.view.has(id)
	}
	out, ok := s.view.sas[st.SAs[0]]
	if !ok {
		return
	}
	for _, id := range st.SAs {
		if sa := s.view.sas[id]; sa.Proto == out.Proto {
			o.Usage = append(o.Usage, Usage{sa.SPI, sa.Dst != out.Dst, sa.Bytes})
		}
	}
	s.owners[flowOf(out)], s.sas[flowOf(out)] = st.Name, append(s.sas[flowOf(out)], st.SAs...)
	c, _ := s.roster.Get(st.Name)
	s.terms[flowOf(out)] = terms{st.Peer, uint64(c.Lifetime.Seconds())}
	if !whole || s.condemned[out.SPI] {
		return
	}
	role := Role("")
	if strings.HasSuffix(st.Phase, "QUICK_R2") { // IKEv1 logs no role, and has it in the name of the state
		role = Responder
	}
	if hint, ok := s.hints[out.SPI]; ok {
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
