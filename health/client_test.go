package health

import (
	"context"
	"net"
	"strings"
	"testing"

	"pluto-supervisor/internal/rundir"
)

func TestAClientGivesUpOnASilentSupervisor(t *testing.T) {
	client := Client{Dir: rundir.Dir(t.TempDir())}
	listener, err := net.Listen("unix", client.Dir.API())
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		if conn, err := listener.Accept(); err == nil {
			context.AfterFunc(t.Context(), func() { conn.Close() })
			_, _ = conn.Read(make([]byte, 1)) // the request has begun
		}
	}()
	if err := client.Restart(ctx); err == nil || !strings.Contains(err.Error(), "did not answer") {
		t.Errorf("have %v", err)
	}
}
