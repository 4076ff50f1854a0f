package converge

import (
	"testing"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
)

func TestACrossingGetsOneRekey(t *testing.T) {
	r := newRig(t, "5.2")
	r.facts.Found.Crossings = []bridge.Crossing{{Name: "c", Parent: 2}}
	r.want("within the lull", r.run(crossingLull/2))
	r.facts.Found.Crossings = []bridge.Crossing{{Name: "c", Parent: 1}}
	r.want("a crossing that lasts", r.run(time.Minute), "rekey after 3s")
}

func TestAnExchangeThatPlutoGaveUpIsRekeyedOnlyIfTheTunnelIsUp(t *testing.T) {
	for up, want := range map[bool][]string{true: {"rekey after 3s"}, false: nil} {
		r := newRig(t, "5.2")
		if up {
			r.establish()
		}
		r.facts.News.GivenUp = map[string]time.Time{"c": r.now}
		r.want("given up", r.run(time.Minute), want...)
	}
}

func TestWhatFollowsAnUnansweredRekey(t *testing.T) {
	request := whack.State{Serial: 3, Name: "c", Parent: 1, Retransmitting: true}
	lost := []string{"renegotiate after 9s"}
	for name, c := range map[string]struct {
		others   []whack.State
		received uint64
		want     []string
	}{
		"timer on the request":    {[]whack.State{request}, 0, lost},
		"another SA":              {[]whack.State{request, {Name: "c", Parent: 9, SAs: []xfrm.SAID{{SPI: 10}, {SPI: 11}}}}, 0, []string{"demote after 1s"}},
		"timer on the IKE SA":     {[]whack.State{{Serial: 1, Name: "c", Retransmitting: true}}, 0, lost},
		"timer on another IKE SA": {[]whack.State{{Serial: 9, Name: "c", Retransmitting: true}}, 0, nil},
		"refused":                 {nil, 0, nil},
		"slow, and uses the SA":   {[]whack.State{request}, 100, nil},
		"cured by the peer":       {[]whack.State{request, {Serial: 4, Name: "c", Parent: 9, SAs: []xfrm.SAID{{SPI: 40}, {SPI: 41}}}}, 0, nil},
	} {
		r := newRig(t, "5.2")
		r.establish()
		r.facts.Found.Connections["c"].Usage = []bridge.Usage{{SPI: 20, Bytes: 500}, {SPI: 21, Inbound: true, Bytes: c.received}}
		r.facts.Found.Crossings = []bridge.Crossing{{Name: "c", Parent: 1}}
		r.want(name, r.run(4*time.Second), "rekey after 3s")
		// The rekey was a second ago.
		r.facts.States = append(r.facts.States, c.others...)
		r.want(name, r.run(time.Minute), c.want...)
	}
}
