package converge

import (
	"slices"
	"testing"
	"time"

	"pluto-supervisor/internal/whack"
)

func TestAPeerThatHasAnsweredGetsLonger(t *testing.T) {
	for phase, want := range map[string]time.Duration{
		"STATE_V2_PARENT_I1": MostPace, "IKE_SA_INIT_I": MostPace, "STATE_MAIN_I1": MostPace,
		"STATE_V2_PARENT_I2": longestYield, "IKE_AUTH_I": longestYield, "NEW_CHILD_I1": longestYield, "ESTABLISHED_IKE_SA": 0,
	} {
		var p Pace
		began, waited := time.Now(), time.Duration(0)
		for p.UnderWay(began.Add(waited), []whack.State{{Serial: 1, Phase: phase}}) {
			waited += 100 * time.Millisecond
		}
		if waited != want {
			t.Errorf("%s: waited %v; want %v", phase, waited, want)
		}
	}
}

func TestWhoWaitsForTheWindow(t *testing.T) {
	began := time.Now()
	deadline := began.Add(peersPatience)
	for name, tt := range map[string]struct {
		underWay    int
		turn        Turn
		after, want time.Duration
	}{
		"an idle tunnel with room":          {narrowestWindow - 1, Turn{Rank: Idle}, 0, 0},
		"an idle tunnel without":            {narrowestWindow, Turn{Rank: Idle}, 0, MostPace},
		"the oldest peer seems absent":      {narrowestWindow, Turn{Rank: Idle}, MostPace, 0},
		"a busy tunnel goes alone":          {1, Turn{Rank: Busy, Deadline: deadline, Behind: 10}, MostPace / 4, MostPace * 3 / 4},
		"the last would come too late":      {1, Turn{Rank: Busy, Deadline: deadline, Behind: 20}, 0, 0},
		"a few take turns however late":     {1, Turn{Rank: Busy, Deadline: began, Behind: 2}, 0, MostPace},
		"a busy one without a script":       {narrowestWindow - 1, Turn{Rank: Busy, Deadline: deadline, NoUpdown: true}, 0, 0},
		"which waits for a full window":     {narrowestWindow, Turn{Rank: Busy, Deadline: deadline, NoUpdown: true}, 0, MostPace},
		"one that has no bridge to wait on": {narrowestWindow, Turn{Rank: Stopped}, 0, 0},
	} {
		var p Pace
		p.TookTurn(time.Second)
		for range tt.underWay {
			p.Began(peer, began)
		}
		if have := p.Wait(tt.turn, began.Add(tt.after)); have != tt.want {
			t.Errorf("%s: waits %v; want %v", name, have, tt.want)
		}
	}
}

func TestInitiatesGoTogetherAsFarAsThereIsRoom(t *testing.T) {
	now := time.Now()
	idle, stopped := Action{Turn: Turn{Rank: Idle}}, Action{Turn: Turn{Rank: Stopped}}
	busy := Action{Turn: Turn{Rank: Busy, Deadline: now.Add(peersPatience)}}
	for name, tt := range map[string]struct {
		underWay  int
		initiates []Action
		want      int
	}{
		"an empty window":          {0, slices.Repeat([]Action{idle}, 10), narrowestWindow},
		"one that is nearly full":  {narrowestWindow - 1, slices.Repeat([]Action{idle}, 10), 1},
		"fewer than there is room": {0, []Action{idle, idle}, 2},
		"a turn comes first":       {0, []Action{busy, idle, idle}, 1},
		"a turn comes later":       {0, []Action{idle, idle, busy, idle}, 2},
		"no bridge, so no window":  {0, []Action{stopped, idle}, 1},
	} {
		var p Pace
		for range tt.underWay {
			p.Began(peer, now)
		}
		if have := p.Together(tt.initiates, now); have != tt.want {
			t.Errorf("%s: have %d; want %d", name, have, tt.want)
		}
	}
}
