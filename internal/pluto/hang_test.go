package pluto

import (
	"testing"
	"time"

	"pluto-supervisor/internal/proc"
)

func TestSlowIsNotHung(t *testing.T) {
	const never = 1000
	asleep := proc.Stat{State: 'S'}
	for name, tt := range map[string]struct {
		sign      func(second int) Sign
		hungAfter int
	}{
		"deadlocked":               {func(int) Sign { return Sign{Stat: asleep} }, 10},
		"stopped during updown":    {func(int) Sign { return Sign{Stat: proc.Stat{State: 'T'}, Children: []proc.Stat{asleep}} }, 10},
		"its updown is stopped":    {func(int) Sign { return Sign{Stat: asleep, Children: []proc.Stat{{State: 'T'}}} }, 10},
		"its updown never ends":    {func(int) Sign { return Sign{Stat: asleep, Children: []proc.Stat{asleep}} }, 120},
		"starved":                  {func(int) Sign { return Sign{Stat: proc.Stat{State: 'R'}} }, 120},
		"spinning":                 {func(s int) Sign { return Sign{Stat: proc.Stat{State: 'S', CPU: uint64(s)}} }, 120},
		"works, then deadlocks":    {func(s int) Sign { return Sign{Stat: proc.Stat{State: 'S', CPU: uint64(min(s, 30))}} }, 40},
		"its lookup never ends":    {func(int) Sign { return Sign{Stat: asleep, Waiting: true} }, 120},
		"one lookup after another": {func(s int) Sign { return Sign{Stat: asleep, Waiting: true, MovedOn: s%20 == 0} }, never},
		"one script after another": {func(s int) Sign { return Sign{Stat: asleep, Children: []proc.Stat{asleep}, MovedOn: s%4 == 0} }, never},
		"stopped during a lookup":  {func(int) Sign { return Sign{Stat: proc.Stat{State: 'T'}, Waiting: true, MovedOn: true} }, 10},
		"answers others, slowly":   {func(s int) Sign { return Sign{Stat: asleep, Heard: s%9 == 0} }, never},
	} {
		watch, second := HangWatch{Timeout: 10 * time.Second}, 1
		for second < never && watch.Look(time.Second, tt.sign(second)) == "" {
			second++
		}
		if second != tt.hungAfter {
			t.Errorf("%s: hung after %d s, want %d", name, second, tt.hungAfter)
		}
	}
}
