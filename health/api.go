package health

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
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
