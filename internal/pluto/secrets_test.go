package pluto

import (
	"os"
	"path/filepath"
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

func TestAnAccidentDuringOurOwnRereadIsStillOne(t *testing.T) {
	accidents := map[string]func(path string) error{"emptied": func(path string) error { return os.Truncate(path, 0) }, "removed": os.Remove}
	for name, accident := range accidents {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "ipsec.secrets")
			if err := os.WriteFile(path, []byte(": PSK \"a key that is long enough\"\n"), 0o600); err != nil {
				t.Fatal(err)
			}
			s := &secretFiles{tree: libreswan.SecretsTree(path), last: &lastSecrets{}, problem: func(status.ProblemCode, error) {}}
			if err := s.Check(); err != nil {
				t.Fatal(err)
			}
			if err := accident(path); err != nil {
				t.Fatal(err)
			}
			reply := whack.Reply(`002 loading secrets from "` + path + "\"\n")
			if s.NoteReply(reply); s.Check() == nil {
				t.Error("the accident has passed for what pluto was meant to have")
			}
			s.NoteClientsReply(reply)
			if err := s.Check(); err != nil {
				t.Errorf("a client means the files as they are, but: %v", err)
			}
		})
	}
}
