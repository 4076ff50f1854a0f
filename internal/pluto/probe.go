package pluto

import (
	"context"
	"fmt"
	"time"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
)

// A Prober asks pluto, one probe at a time, whether it lives.
type Prober struct {
	Interval, Timeout time.Duration
	// Answered is told how long each answer has taken, and Silent how long pluto has said nothing, or zero while that is usual.
	Answered, Silent func(time.Duration)
	Problem          func(status.ProblemCode, error)
}

// A Hang is the proof that pluto has hung.
type Hang struct {
	Why      string
	Evidence *status.Evidence
}

// AwaitHang returns nil if ctx ends first. A kill needs proof, so time counts against pluto only while we can both ask it and look at it.
func (p Prober) AwaitHang(ctx context.Context, process Process) *Hang {
	step := min(p.Interval, p.Timeout/2, time.Second)
	watch := HangWatch{Timeout: p.Timeout}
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
				p.Problem(status.ProblemResources, fmt.Errorf("pluto can't be probed, so a hang would go unseen: %w: raise the supervisor's limits", err))
				wait.Sleep(ctx, step)
				continue
			}
			p.Problem(status.ProblemResources, nil)
			if err == nil {
				p.Answered(time.Since(asked))
				watch = HangWatch{Timeout: p.Timeout}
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
	p.Silent(silence)
}

func evidence(sign Sign) *status.Evidence {
	const listed = 8
	e := &status.Evidence{ProcessState: string(rune(sign.Stat.State)), Wchan: proc.Wchan(sign.Stat.Pid)}
	for _, child := range sign.Children[:min(len(sign.Children), listed)] {
		e.Children = append(e.Children, fmt.Sprintf("%d %s (%c)", child.Pid, child.Name, child.State))
	}
	return e
}
