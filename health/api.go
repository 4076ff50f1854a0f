package health

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"
)

// probePaths are the routes of the three probes.
var probePaths = map[string]string{"live": "/livez", "ready": "/readyz", "converged": "/convergedz"}

// Handler serves the read-only routes, and POST /restart if restart isn't nil.
func Handler(board *Board, restart func(context.Context) error) http.Handler {
	mux := http.NewServeMux()
	for probe, path := range probePaths {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			if verdict := board.Verdict(probe); !verdict.OK {
				http.Error(w, verdict.Reason, http.StatusServiceUnavailable)
				return
			}
			fmt.Fprintln(w, "ok")
		})
	}
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		status := board.Status()
		// Pluto's log names peers and identities, which is for root alone.
		for i := range status.Recoveries {
			if restart == nil {
				status.Recoveries[i].Evidence = nil
			}
		}
		w.Header().Set("Content-Type", "application/json")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(status) // fails only if the client has gone
	})
	mux.Handle("GET /metrics", promhttp.HandlerFor(board.Metrics.Registry, promhttp.HandlerOpts{
		MaxRequestsInFlight: 4, DisableCompression: true, ErrorHandling: promhttp.ContinueOnError,
	}))
	if restart != nil {
		mux.HandleFunc("POST /restart", func(w http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(w).SetWriteDeadline(time.Time{})
			if err := restart(r.Context()); err != nil {
				http.Error(w, err.Error(), http.StatusConflict)
				return
			}
			fmt.Fprintln(w, "ok")
		})
	}
	return mux
}

// Serve answers on listener until stop is called.
func Serve(listener net.Listener, handler http.Handler, log hclog.Logger) (stop func()) {
	// Strangers on TCP must not use up the descriptors that the gate needs.
	const maxConnections = 64
	server := &http.Server{
		Handler: handler, ReadHeaderTimeout: 5 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 5 * time.Second,
		MaxHeaderBytes: 16 << 10, ErrorLog: log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
	}
	go func() { _ = server.Serve(netutil.LimitListener(listener, maxConnections)) }()
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = cmp.Or(server.Shutdown(ctx), server.Close())
	}
}
