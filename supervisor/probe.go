package supervisor

import (
	"fmt"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
)

// probe asks pluto, one probe at a time, whether it lives, and ends the life if it has hung.
// A kill needs proof, so time counts against pluto only while we can both ask it and look at it.
func (l *life) probe() {
	step := min(l.ProbeInterval, l.ProbeTimeout/2, time.Second)
	watch := health.HangWatch{Timeout: l.ProbeTimeout}
	var answer chan error
	var awaited proc.Awaited
	for asked := time.Now(); l.ctx.Err() == nil; {
		if answer == nil {
			answer, asked = make(chan error, 1), time.Now()
			go func(answer chan error) { answer <- l.client.Probe(l.ctx) }(answer)
		}
		looked := time.Now()
		select {
		case err := <-answer:
			answer = nil
			if whack.IsShortage(err) {
				l.problem(health.ProblemResources, fmt.Errorf("pluto can't be probed, so a hang would go unseen: %w: raise the supervisor's limits", err))
				sleep(l.ctx, step)
				continue
			}
			l.problem(health.ProblemResources, nil)
			if err == nil {
				l.board.Metrics.Probed(time.Since(asked))
				watch = health.HangWatch{Timeout: l.ProbeTimeout}
				l.noteSilence(0)
				sleep(l.ctx, untilPulse(l.ProbeInterval))
				continue
			}
			looked = time.Now() // a wrong answer is not one
			sleep(l.ctx, step)
		case <-time.After(step):
		}
		activity, err := proc.Observe(l.child.Pid)
		if whack.IsShortage(err) {
			continue
		}
		sign := health.Sign{
			Heard: l.client.Heard().After(looked), Stat: activity.Stat, Children: activity.Children,
			Waiting: activity.WaitEnds || activity.DumpingCore || l.client.Prompting(), MovedOn: activity.Awaited != awaited,
		}
		awaited = activity.Awaited
		if why := watch.Look(step, sign); why != "" {
			l.end(&verdict{health.CauseHang, "pluto " + why, evidence(sign)})
		}
		l.noteSilence(watch.Silence())
	}
}

func (l *life) noteSilence(silence time.Duration) {
	const usual = 2 * time.Second
	if silence <= usual {
		silence = 0
	}
	l.board.Update(func(f *health.Facts) { f.Silence = silence })
}

func evidence(sign health.Sign) *health.Evidence {
	const listed = 8
	e := &health.Evidence{ProcessState: string(rune(sign.Stat.State)), Wchan: proc.Wchan(sign.Stat.Pid)}
	for _, child := range sign.Children[:min(len(sign.Children), listed)] {
		e.Children = append(e.Children, fmt.Sprintf("%d %s (%c)", child.Pid, child.Name, child.State))
	}
	return e
}
