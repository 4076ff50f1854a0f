package state

import (
	"slices"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
)

func TestWhatCountsAsACrossing(t *testing.T) {
	const earlier, later = 100, 200
	ours := whack.Established{Name: "a", Initiator: true, Out: later}
	for name, c := range map[string]struct {
		change func(m *model, k *Keeper, second *whack.State)
		want   []bridge.Crossing
	}{
		"two IKE SAs at once":      {func(*model, *Keeper, *whack.State) {}, []bridge.Crossing{{Name: "a", Parent: 3}}},
		"the peer uses the former": {func(m *model, _ *Keeper, _ *whack.State) { m.SA(earlier+1).Bytes++ }, []bridge.Crossing{{Name: "a", Parent: 3}}},
		"the peer uses the latter": {func(m *model, _ *Keeper, _ *whack.State) { m.SA(later+1).Bytes++ }, nil},
		"the peer came back":       {func(m *model, _ *Keeper, _ *whack.State) { m.SA(earlier).Added -= bridge.CrossingSeconds }, nil},
		"a rekey":                  {func(_ *model, _ *Keeper, s *whack.State) { s.Parent = 1 }, nil},
		"IKEv1":                    {func(_ *model, _ *Keeper, s *whack.State) { s.Phase = "STATE_QUICK_R2" }, nil},
		"ours ended last":          {func(_ *model, k *Keeper, _ *whack.State) { k.NoteEstablished(ours) }, nil},
		"ours ended last, in the same second": {func(m *model, k *Keeper, _ *whack.State) {
			m.SA(earlier).Added++
			k.NoteEstablished(ours)
		}, []bridge.Crossing{{Name: "a", Parent: 1}}},
	} {
		m := &model{}
		k := newKeeper(m, "")
		var states []whack.State
		for i, spi := range []uint32{earlier, later} {
			m.establish(&conn{}, 16389, spi)
			states = append(states, whack.State{Name: "a", Parent: 2*i + 1, Phase: "ESTABLISHED_CHILD_SA", SAs: []xfrm.SAID{
				{Dst: there, SPI: spi, Proto: 50}, {Dst: here, SPI: spi + 1, Proto: 50},
			}})
		}
		m.SA(earlier).Added = m.SA(later).Added - 1
		c.change(m, k, &states[1])
		conns := whack.NewLoaded([]whack.Connection{{Name: "a", Parsed: true, Local: whack.End{Host: here}, Remote: whack.End{Host: there}}})
		found, err := k.Poll(func(bool) (*whack.Loaded, []whack.State, error) { return conns, states, nil }, func(string) bridge.Intent { return bridge.Intent{Known: true} })
		if must(t, err); !slices.Equal(found.Crossings, c.want) {
			t.Errorf("%s: found %v; want %v", name, found.Crossings, c.want)
		}
	}
}
