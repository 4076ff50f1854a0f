package health

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"pluto-supervisor/internal/status"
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
		w.Header().Set("Content-Type", "application/json")
		_ = writeStatus(w, board.Shared(), restart != nil) // fails only if the client has gone
	})
	mux.Handle("GET /metrics", promhttp.HandlerFor(board.Metrics.Registry, promhttp.HandlerOpts{
		MaxRequestsInFlight: 4, DisableCompression: true, ErrorHandling: promhttp.ContinueOnError,
	}))
	if restart != nil {
		mux.HandleFunc("POST /restart", func(w http.ResponseWriter, r *http.Request) {
			if !admitOrder(w, r) {
				return
			}
			if err := restart(r.Context()); err != nil {
				http.Error(w, err.Error(), http.StatusConflict)
				return
			}
			fmt.Fprintln(w, "ok")
		})
	}
	return mux
}

// writeStatus encodes one connection at a time, so that a slow reader holds no copy of them all.
// Pluto's log, and who is connected to whom, are for root alone.
func writeStatus(w io.Writer, all status.Status, forRoot bool) error {
	const indent, key = "  ", "\n  \"connections\": ["
	connections := all.Connections
	all.Connections = []status.Connection{}
	if !forRoot {
		all.Clients = []status.Client{}
	}
	for i := range all.Recoveries {
		if !forRoot {
			all.Recoveries[i].Evidence = nil
		}
	}
	for i := range all.Closed {
		if !forRoot {
			all.Closed[i].Selector = ""
		}
	}
	text, err := json.MarshalIndent(all, "", indent)
	if err != nil {
		return err
	}
	before, after, _ := bytes.Cut(text, []byte(key))
	var part bytes.Buffer
	part.Write(before)
	part.WriteString(key)
	encoder := json.NewEncoder(&part)
	encoder.SetIndent(indent+indent, indent)
	var c status.Connection // one for all, since the encoder's argument goes to the heap
	for i := range connections {
		if c = connections[i].Aged(); !forRoot {
			c.Local, c.Peers, c.Selectors, c.LastError.Line = "", "", "", ""
		}
		part.WriteString("\n" + indent + indent)
		if err := encoder.Encode(&c); err != nil {
			return err
		}
		part.Truncate(part.Len() - len("\n"))
		if i < len(connections)-1 {
			part.WriteString(",")
		} else {
			part.WriteString("\n" + indent)
		}
		if _, err := part.WriteTo(w); err != nil {
			return err
		}
	}
	part.Write(after)
	part.WriteString("\n")
	_, err = part.WriteTo(w)
	return err
}
