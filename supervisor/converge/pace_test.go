package converge

import (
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
	for name, tt := range map[string]struct {
		underWay       int
		quiet, patient bool
		after, want    time.Duration
	}{
		"a quiet tunnel with room":          {narrowestWindow - 1, true, true, 0, 0},
		"a quiet tunnel without":            {narrowestWindow, true, true, 0, MostPace},
		"the oldest peer seems absent":      {narrowestWindow, true, true, MostPace, 0},
		"a busy tunnel goes alone":          {1, false, true, MostPace / 4, MostPace * 3 / 4},
		"one that has no bridge to wait on": {narrowestWindow, false, false, 0, 0},
	} {
		var p Pace
		began := time.Now()
		for range tt.underWay {
			p.BeganQuiet(peer, began)
		}
		if have := p.Wait(tt.quiet, tt.patient, began.Add(tt.after)); have != tt.want {
			t.Errorf("%s: waits %v; want %v", name, have, tt.want)
		}
	}
}
