package bridge

import (
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// crossingSeconds is how far apart two exchanges may end and still have run at once. It is pluto's default retransmit-timeout.
const CrossingSeconds = 60

// A Crossing is a tunnel that was negotiated twice at once, under two IKE SAs, and whose later SAs the peer has yet to use.
// We send on those. The peer lacks them if it gave up its exchange just before pluto answered.
type Crossing struct {
	Name string
	// Parent is the IKE SA of the later SAs.
	Parent int
}

// Heard reports whether the peer has sent anything on a Child SA.
func (f Findings) Heard(child whack.State) bool {
	o := f.Connections[child.Name]
	return o != nil && slices.ContainsFunc(o.Usage, func(u Usage) bool {
		return u.Inbound && u.Bytes > 0 && slices.ContainsFunc(child.SAs, func(id xfrm.SAID) bool { return id.SPI == u.SPI })
	})
}

// crossings leaves out IKEv1, whose responder waits for a third message, and templates, whose instances whack can't tell apart.
func (s *poller) crossings(states []whack.State) []Crossing {
	children := map[xfrm.SAID]whack.State{}
	for _, st := range states {
		if st.IsIKEv2Child() && len(s.View.Flows[kernel.FlowOf(s.View.SAs[st.SAs[0]])]) > 1 {
			children[st.SAs[0]] = st
		}
	}
	var found []Crossing
	for id, st := range children {
		out := s.View.SAs[id]
		generations := s.View.Flows[kernel.FlowOf(out)]
		c, _ := s.Loaded.Get(st.Name)
		// Of SAs from the same second, the kernel may take any.
		if out.Added < generations[0].Added || s.Hints[out.SPI].Initiator || s.Closing[out.SPI] || c.Template() {
			continue
		}
		crossed := slices.ContainsFunc(generations, func(other xfrm.SA) bool {
			rival, listed := children[kernel.Unmarked(other.SAID)]
			return listed && rival.Parent != st.Parent && out.Added <= other.Added+CrossingSeconds
		})
		if crossed && !s.Found.Heard(st) {
			found = append(found, Crossing{st.Name, st.Parent})
		}
	}
	return found
}
