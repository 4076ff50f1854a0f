package health

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"pluto-supervisor/internal/status"
)

// WithReload adds POST /reload to the other routes.
func WithReload(others http.Handler, reload func(ctx context.Context, dryRun bool) status.Reload) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/reload" {
			others.ServeHTTP(w, r)
			return
		}
		if !isPost(w, r) {
			return
		}
		// A mistyped dry run must not pass for a real one.
		dryRun := r.URL.RawQuery == dryRunQuery
		if !dryRun && r.URL.RawQuery != "" {
			http.Error(w, "the only query is ?"+dryRunQuery, http.StatusBadRequest)
			return
		}
		if !admitOrder(w, r) {
			return
		}
		result := reload(r.Context(), dryRun)
		w.Header().Set("Content-Type", "application/json")
		if len(result.Refused) > 0 {
			w.WriteHeader(http.StatusConflict)
		}
		_ = result.WriteJSON(w) // fails only if the client has gone
	})
}

// isPost refuses any other request.
func isPost(w http.ResponseWriter, r *http.Request) bool {
	if r.Method != http.MethodPost {
		w.Header().Set("Allow", http.MethodPost)
		http.Error(w, "use POST", http.StatusMethodNotAllowed)
	}
	return r.Method == http.MethodPost
}

const dryRunQuery = "dry_run=true"

// Reload applies the config's files, and returns when that is in force. What was refused is in the result, and is no error.
func (c Client) Reload(ctx context.Context, dryRun bool) (result status.Reload, err error) {
	path := "/reload"
	if dryRun {
		path += "?" + dryRunQuery
	}
	body, err := c.do(ctx, http.MethodPost, path)
	if json.Unmarshal(body, &result) == nil {
		return result, nil
	}
	if err == nil {
		err = fmt.Errorf("the supervisor's answer can't be read: %.200q", body)
	}
	return status.Reload{}, err
}
