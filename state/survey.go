package state

import (
	"fmt"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// Standing is what the ledger knows of a connection, as far as it matters to what was kept for it.
type Standing int

// The standings.
const (
	Unknown Standing = iota
	Declared
	TakenDown
)

// A Role is which side began a connection's last exchange.
type Role string

// The roles. The empty one is not known.
const (
	Initiator Role = "initiator"
	Responder Role = "responder"
)

// An Observation is one connection's part of the kernel.
type Observation struct {
	// Peers has one entry for each established peer; a template can have many.
	Peers []Peering
	Role  Role
	// Policy is set if the kernel has an outbound policy for it.
	Policy bool
	Usage  []Usage
}

// Usage is what one SA has carried.
type Usage struct {
	SPI     uint32
	Inbound bool
	Bytes   uint64
}

// Drift is something that pluto believes in and the kernel lacks.
type Drift struct {
	Name string
	// Kind is "sa" or "policy".
	Kind, Missing string
}

// Findings are what a survey brought out.
type Findings struct {
	Connections map[string]*Observation
	Drift       []Drift
	// Unsure is set if there is a sign of more drift, which another survey must confirm.
	Unsure bool
	// Fenced names the connections whose policies another process has just deleted.
	Fenced []string
	// Abandoned describes what was removed because nobody claimed it.
	Abandoned []string
	Crossings []Crossing
}

// A surveyor brings the snapshot and the guards up to date with a living pluto.
// The dump is older than the listing: so pluto was alive, and not on its way out, when a policy was found missing.
type surveyor struct {
	view         *view
	snap         *snapshot
	roster       *Roster
	hints        map[uint32]whack.Established
	condemned    map[uint32]bool
	standing     func(name string) Standing
	claimTimeout time.Duration
	now          time.Time

	plan   plan
	found  Findings
	listed map[xfrm.SAID]bool
	owners map[flow]string
	// placed has the flows that a connection's own policy uses.
	placed map[flow]bool
	sas    map[flow][]xfrm.SAID
}

func (s *surveyor) run(states []whack.State) {
	s.found.Connections = map[string]*Observation{}
	s.listed, s.owners, s.sas = map[xfrm.SAID]bool{}, map[flow]string{}, map[flow][]xfrm.SAID{}
	for _, st := range states {
		s.state(st)
	}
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
	}
	for f, name := range s.owners {
		if sa := s.view.sas[s.sas[f][0]]; !s.condemned[sa.SPI] && !s.observe(name).Policy {
			s.found.Drift = append(s.found.Drift, Drift{name, "policy", fmt.Sprint("the outbound policy for ", sa.SAID)})
		}
	}
	for id, record := range s.snap.kept {
		if k := s.view.kept[id]; k != nil && len(k.sites) > 0 {
			s.claim(k, record)
		}
	}
}

func (s *surveyor) observe(name string) *Observation {
	if s.found.Connections[name] == nil {
		s.found.Connections[name] = &Observation{}
	}
	return s.found.Connections[name]
}

func (s *surveyor) state(st whack.State) {
	if len(st.SAs) == 0 {
		return
	}
	o, whole := s.observe(st.Name), true
	for _, id := range st.SAs {
		s.listed[id] = true
		if !s.view.has(id) {
			s.found.Drift, whole = append(s.found.Drift, Drift{st.Name, "sa", id.String()}), false
		}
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
	if !whole || s.condemned[out.SPI] {
		return
	}
	role := Role("")
	if hint, ok := s.hints[out.SPI]; ok {
		role = map[bool]Role{true: Initiator, false: Responder}[hint.Initiator]
	}
	// SAs of both roles mean that the two ends crossed, and that neither can count on the other to wait.
	if len(o.Peers) > 0 && o.Role != role {
		role = ""
	}
	if o.Role = role; !slices.Contains(o.Peers, Peering{st.Name, out.Src, out.Dst}) {
		o.Peers = append(o.Peers, Peering{st.Name, out.Src, out.Dst})
	}
}

func (s *surveyor) site(at *site) {
	record, recorded := s.snap.sites[at.key]
	if at.live == nil {
		if !recorded || at.stale != nil || at.bridge != nil {
			return
		}
		// Pluto removes SAs along with their policy, and it never removes a guard.
		stillUp := slices.ContainsFunc(record.sas, func(id xfrm.SAID) bool { return s.listed[id] && s.view.has(id) && !s.condemned[id.SPI] })
		if record.name != "" && (stillUp || record.guarded && at.guard == nil) {
			s.found.Fenced = append(s.found.Fenced, record.name)
		}
		s.forget(at)
		return
	}
	next := siteRecord{guarded: protects(*at.live)}
	if isTunnel(*at.live) {
		for _, f := range flowsOf(*at.live) {
			if name, ok := s.owners[f]; ok && !s.borrows(at, f) {
				next.name, next.sas = name, s.sas[f]
			}
		}
	} else if c, ok := s.roster.routedAt(at.key); ok {
		next.name = c.Name
		if at.bridge != nil && c.Shunt {
			s.plan.add(s.view.kept[tagOf(at.bridge.Lifetime).id()].remove()...)
		}
	}
	if next.name == "" && recorded && (at.bridge != nil || s.roster.Loaded(record.name)) {
		next.name = record.name
	} else if next.name == "" {
		if recorded {
			s.forget(at)
		}
		return
	}
	s.snap.sites[at.key] = next
	s.observe(next.name).Policy = true
	if next.guarded && at.guard == nil {
		s.plan.add(put{guardFor(at.key)})
	} else if !next.guarded && at.guard != nil {
		s.plan.add(deletePolicy{at.guard.Key})
	}
}

// placedFlows leaves out the instances of templates, for which pluto may install more than their listing shows.
func (s *surveyor) placedFlows() map[flow]bool {
	placed := map[flow]bool{}
	for _, at := range s.view.sites {
		if at.live == nil || !isTunnel(*at.live) {
			continue
		}
		owners := s.roster.at(at.key)
		for _, f := range flowsOf(*at.live) {
			placed[f] = placed[f] || slices.ContainsFunc(owners, func(c whack.Connection) bool { return c.Name == s.owners[f] && !c.Instance && !c.Template() })
		}
	}
	return placed
}

// borrows reports whether a policy is an administrator's, which sends more traffic through the SAs of one of pluto's tunnels.
func (s *surveyor) borrows(at *site, f flow) bool {
	return s.placed[f] && len(s.roster.at(at.key)) == 0
}

func (s *surveyor) forget(at *site) {
	delete(s.snap.sites, at.key)
	if at.guard != nil {
		s.plan.add(deletePolicy{at.guard.Key})
	}
}

// claim finds a kept tunnel's connection, and removes a tunnel that has had none for too long.
func (s *surveyor) claim(k *kept, record *keptRecord) {
	local, peer := k.hosts()
	name := ""
	if k.tunnel {
		name = s.roster.claimant(k.sites[0].key, local, peer, record.name)
	}
	if record.claimed = name != ""; record.claimed {
		record.name = name
	}
	switch standing := s.standing(record.name); {
	case record.claimed && standing == TakenDown:
	case record.claimed, standing != Unknown && !s.roster.Loaded(record.name):
		record.waiting = time.Time{}
		return
	case record.waiting.IsZero():
		record.waiting = s.now
		return
	case s.now.Sub(record.waiting) < s.claimTimeout:
		return
	default:
		s.found.Abandoned = append(s.found.Abandoned, k.sites[0].key.Selector.String())
	}
	s.plan.add(s.snap.discard(k)...)
}

// discard forgets a kept tunnel and plans its removal. Of one that was only presumed and never claimed, just our bridges go.
func (s *snapshot) discard(k *kept) []change {
	claimed := s.kept[k.id].claimed
	delete(s.kept, k.id)
	if k.presumed && !claimed {
		return k.unbridge()
	}
	for _, at := range k.sites {
		if at.live == nil {
			delete(s.sites, at.key)
		}
	}
	return k.remove()
}
