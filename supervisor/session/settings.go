package session

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// This file gives a new pluto the public keys and the other settings that clients gave the last one.

// settings is how that has gone. It stays as Load has left it.
type settings struct {
	lost []intent.Setting
	// toggled has the serials of the toggles that this pluto has had.
	toggled []uint64
}

// encodeSettingsAgain is for those of another build. One that can't be encoded stays as it is, for the status to name.
func (r refresh) encodeSettingsAgain(ctx context.Context) {
	ledger, protocol := r.config.Store.Ledger, r.build.Protocol
	for _, stored := range ledger.Settings() {
		if stored.Build == protocol.Build {
			continue
		}
		if request, ok := r.encodeAgain(ctx, stored.Args); ok {
			if fresh, ok := protocol.SettingOf(request, stored.Option); ok {
				ledger.ReplaceSetting(stored.Encoded(fresh, protocol.Build))
			}
		}
	}
}

func (s *Session) replaySettings(ctx context.Context) error {
	var requests []whack.Request
	var sent []intent.Setting
	s.settings.lost = nil
	for _, setting := range s.config.Store.Ledger.Settings() {
		switch {
		case setting.Build != s.protocol.Build || len(setting.Requests) == 0:
			s.settings.lost = append(s.settings.lost, setting)
		case setting.Toggle:
			if err := s.toggleOnce(ctx, setting); err != nil {
				return err
			}
		default:
			sent = append(sent, setting)
			requests = append(requests, whack.Request{Ops: whack.Key, Bytes: setting.Requests[0]})
		}
	}
	return s.pluto.DoAll(ctx, requests, func(i int, reply whack.Reply) {
		s.config.Progress()
		if reply.Err() != nil {
			s.settings.lost = append(s.settings.lost, sent[i])
		}
	})
}

// toggleOnce sends a toggle unless this pluto has had it. A replay that was cut short begins again, and would undo it.
func (s *Session) toggleOnce(ctx context.Context, toggle intent.Setting) error {
	if slices.Contains(s.settings.toggled, toggle.Serial) {
		return nil
	}
	_, err := s.pluto.Submit(ctx, whack.Request{Ops: whack.Set, Bytes: toggle.Requests[0]})
	if !errors.Is(err, whack.ErrUnsent) {
		s.settings.toggled = append(s.settings.toggled, toggle.Serial)
	}
	return err
}

// problem names the settings that pluto lacks, if there are any.
func (s settings) problem() error {
	if len(s.lost) == 0 {
		return nil
	}
	first := "one from a client whose arguments were hidden"
	if args := s.lost[0].Args; args != nil {
		first = fmt.Sprintf("%.100q", strings.Join(args, " "))
	}
	return fmt.Errorf("this pluto lacks %d of the public keys and other settings that clients had set, such as %s: "+
		`set them again; "pluto-supervisor restart" then clears this`, len(s.lost), first)
}

// ForgetLostSettings is for an operator's restart of a pluto that is ready, by which time the status has named them.
func (s *Session) ForgetLostSettings() {
	if !s.protocol.Calibrated() {
		return // no setting could be sent, and the next pluto may take them all
	}
	for _, setting := range s.settings.lost {
		s.config.Store.Ledger.DropSetting(setting.Serial)
	}
}
