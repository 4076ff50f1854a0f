package supervisor

import (
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto/plutotest"
)

// This file has the histories with peers that keep what we abandon, as strongSwan does.

// forgiveContact is for a peer that drops all SAs with us. Its tunnels are dark until each has had its exchange, and stay closed.
func (s *simulation) forgiveContact(peer netip.Addr) {
	for _, p := range s.probes {
		if in := s.intents[p.carriedBy]; in != nil && in.role.peerAddr() == peer {
			p.carriedBy = ""
		}
	}
}

// The site's third subnet is within its first, and that within its second.
func TestAWiderSubnetWorksWithAPeerThatKeepsTheNarrowerOne(t *testing.T) {
	for _, traffic := range []bool{true, false} {
		for _, how := range []verb{reloadEdit, edit} {
			mustHold(t, history{
				sections: []section{{site, thirdSubnet}, {inner, secondSubnet}}, traffic: traffic, habits: plutotest.Habits{KeepsOldChildren: true},
				moves: []move{{verb: how, role: site, variant: autoStart, pause: settleTime}},
			}, "4.10", "5.2")
		}
	}
}

func TestAPeerThatRefusesASecondIKESAIsToldToDropTheFirst(t *testing.T) {
	for _, fault := range []move{{verb: crash}, {verb: die}, {verb: reloadEdit, variant: autoRoute}} {
		fault.pause = settleTime
		mustHold(t, history{
			sections: []section{{site, autoAdd}}, traffic: true, habits: plutotest.Habits{KeepsOldChildren: true, RefusesDuplicates: true},
			moves: []move{{verb: dial, role: site, pause: settleTime}, fault},
		}, "4.10", "5.2")
	}
}

// These keep to the config's tunnels, which are always up. What a tunnel has abandoned before it was taken down, nothing remembers.
func TestRandomHistoriesWithPeersThatKeepOldSAs(t *testing.T) {
	verbs := []verb{reloadEdit, reloadEdit, reloadEdit, edit, restart, crash, hang, dial, rekey}
	for seed := range uint64(*histories / 5) {
		random := rand.New(rand.NewPCG(*firstSeed+seed, 1))
		h := history{traffic: random.IntN(3) > 0, habits: plutotest.Habits{KeepsOldChildren: true, RefusesDuplicates: random.IntN(2) == 0}}
		h.sections = []section{{site, 3 * random.IntN(3)}, {second, autoStart}}
		for range 2 + random.IntN(5) {
			h.moves = append(h.moves, move{verb: verbs[random.IntN(len(verbs))], role: site, variant: 3 * random.IntN(3), pause: 10 * time.Second})
		}
		mustHold(t, h, []libreswan.Version{"4.10", "5.2"}[seed%2])
	}
}
