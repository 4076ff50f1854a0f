package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// This file gives a new pluto the public keys and the other settings that clients gave the last one.

// refreshSettings encodes those of another build again. One that can't be stays as it is, for replaySettings to name.
func (l *life) refreshSettings(recorder whack.Recorder) {
	protocol := l.build.protocol
	for _, stored := range l.ledger.Settings() {
		if stored.Build == protocol.Build {
			continue
		}
		if r, ok := l.encodeAgain(recorder, stored.Args); ok {
			if fresh, ok := protocol.SettingOf(r, stored.Option); ok {
				l.ledger.ReplaceSetting(stored.Encoded(fresh, protocol.Build))
			}
		}
	}
}

func (l *life) replaySettings(ctx context.Context) error {
	var requests []whack.Request
	var sent, lost []state.Setting
	for _, setting := range l.ledger.Settings() {
		if setting.Build != l.buildID() || len(setting.Requests) == 0 {
			lost = append(lost, setting)
			continue
		}
		if setting.Toggle {
			if err := l.toggleOnce(ctx, setting); err != nil {
				return err
			}
			continue
		}
		sent = append(sent, setting)
		requests = append(requests, whack.Request{Ops: whack.Key, Bytes: setting.Requests[0]})
	}
	err := l.client.DoAll(ctx, requests, func(i int, reply whack.Reply) {
		l.progress()
		if reply.Err() != nil {
			lost = append(lost, sent[i])
		}
	})
	l.lostSettings = lost
	return err
}

// toggleOnce sends a toggle unless this pluto has had it. A replay that was cut short begins again, and would undo it.
func (l *life) toggleOnce(ctx context.Context, toggle state.Setting) error {
	if slices.Contains(l.toggled, toggle.Serial) {
		return nil
	}
	_, err := l.client.Do(ctx, whack.Request{Ops: whack.Set, Bytes: toggle.Requests[0]})
	if !errors.Is(err, whack.ErrUnsent) {
		l.toggled = append(l.toggled, toggle.Serial)
	}
	return err
}

// reportLostSettings raises or clears the problem, once a replay is over.
func (l *life) reportLostSettings() {
	if len(l.lostSettings) == 0 {
		l.problem(health.ProblemReplay, nil)
		return
	}
	first := "one from a client whose arguments were hidden"
	if args := l.lostSettings[0].Args; args != nil {
		first = fmt.Sprintf("%.100q", strings.Join(args, " "))
	}
	l.problem(health.ProblemReplay, fmt.Errorf("this pluto lacks %d of the public keys and other settings that clients had set, such as %s: "+
		`set them again; "pluto-supervisor restart" then clears this`, len(l.lostSettings), first))
}

// forgetLostSettings is for an operator's restart, by which time the status has named them.
func (l *life) forgetLostSettings() {
	if l.client.Protocol == nil {
		return // no setting could be sent, and the next pluto may take them all
	}
	for _, setting := range l.lostSettings {
		l.ledger.DropSetting(setting.Serial)
	}
}
