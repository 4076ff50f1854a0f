package health

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"

	"pluto-supervisor/internal/status"
)

// WithOpen adds POST /open?name=NAME to the other routes.
func WithOpen(others http.Handler, open func(name string) (status.Opened, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/open" {
			others.ServeHTTP(w, r)
			return
		}
		if !isPost(w, r) {
			return
		}
		// Whoever adds a query such as dry_run=true must not get the real thing.
		query, err := url.ParseQuery(r.URL.RawQuery)
		if err != nil || len(query) != 1 || len(query["name"]) != 1 {
			http.Error(w, "the query must be ?name=NAME, and no more", http.StatusBadRequest)
			return
		}
		if !admitOrder(w, r) {
			return
		}
		opened, err := open(query.Get("name"))
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(opened) // fails only if the client has gone
	})
}

// Open lets the traffic pass that an edit has left closed of a connection or a section.
func (c Client) Open(ctx context.Context, name string) (opened status.Opened, err error) {
	body, err := c.do(ctx, http.MethodPost, "/open?name="+url.QueryEscape(name))
	if err == nil && json.Unmarshal(body, &opened) != nil {
		err = fmt.Errorf("the supervisor's answer can't be read: %.200q", body)
	}
	return opened, err
}
