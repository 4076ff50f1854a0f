package pluto

import (
	"context"
	"fmt"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
)

// A Prober asks pluto, one probe at a time, whether it lives.
type Prober struct {
	Interval, Timeout time.Duration
	Board             *health.Board
	Problem           func(health.ProblemCode, error)
}

// A Hang is the proof that pluto has hung.
type Hang struct {
	Why      string
	Evidence *health.Evidence
}

// AwaitHang returns nil if ctx ends first. A kill needs proof, so time counts against pluto only while we can both ask it and look at it.
func (p Prober) AwaitHang(ctx context.Context, process Process) *Hang {
	step := min(p.Interval, p.Timeout/2, time.Second)
	watch := health.HangWatch{Timeout: p.Timeout}
	var answer chan error
	for asked := time.Now(); ctx.Err() == nil; {
		if answer == nil {
			answer, asked = make(chan error, 1), time.Now()
			go func(answer chan error) { answer <- process.Pluto().Probe(ctx) }(answer)
		}
		looked := time.Now()
		select {
		case err := <-answer:
			answer = nil
			if whack.IsShortage(err) {
				p.Problem(health.ProblemResources, fmt.Errorf("pluto can't be probed, so a hang would go unseen: %w: raise the supervisor's limits", err))
				wait.Sleep(ctx, step)
				continue
			}
			p.Problem(health.ProblemResources, nil)
			if err == nil {
				p.Board.Metrics.Probed(time.Since(asked))
				watch = health.HangWatch{Timeout: p.Timeout}
				p.noteSilence(0)
				wait.Sleep(ctx, wait.UntilPulse(p.Interval))
				continue
			}
			looked = time.Now() // a wrong answer is not one
			wait.Sleep(ctx, step)
		case <-time.After(step):
		}
		sign, err := process.Look()
		if err != nil {
			continue
		}
		sign.Heard = process.Heard().After(looked)
		why := watch.Look(step, sign)
		p.noteSilence(watch.Silence())
		if why != "" {
			return &Hang{why, evidence(sign)}
		}
	}
	return nil
}

func (p Prober) noteSilence(silence time.Duration) {
	const usual = 2 * time.Second
	if silence <= usual {
		silence = 0
	}
	p.Board.Update(func(f *health.Facts) { f.Silence = silence })
}

func evidence(sign health.Sign) *health.Evidence {
	const listed = 8
	e := &health.Evidence{ProcessState: string(rune(sign.Stat.State)), Wchan: proc.Wchan(sign.Stat.Pid)}
	for _, child := range sign.Children[:min(len(sign.Children), listed)] {
		e.Children = append(e.Children, fmt.Sprintf("%d %s (%c)", child.Pid, child.Name, child.State))
	}
	return e
}
