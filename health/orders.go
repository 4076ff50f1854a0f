package health

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
)

// This file has the routes that are about one connection, and their client. Only root's socket serves them.

// Orders are what those routes do.
type Orders struct {
	Open            func(name string) (status.Opened, error)
	Suspend, Resume func(ctx context.Context, name string) (status.Maintained, error)
	Renew           func(ctx context.Context, name string, wait time.Duration) (status.Maintained, error)
	History         func(name string, since time.Time) ([]status.Event, error)
}

// RenewalWait is how long a renewal waits for new SAs, unless it is told otherwise.
const RenewalWait = 30 * time.Second

// WithOrders adds them to the other routes.
func WithOrders(others http.Handler, orders Orders) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", others)
	mux.Handle("/open", order(nil, func(_ context.Context, query url.Values) (status.Opened, error) {
		return orders.Open(query.Get("name"))
	}))
	mux.Handle("/suspend", order(nil, func(ctx context.Context, query url.Values) (status.Maintained, error) {
		return orders.Suspend(ctx, query.Get("name"))
	}))
	mux.Handle("/resume", order(nil, func(ctx context.Context, query url.Values) (status.Maintained, error) {
		return orders.Resume(ctx, query.Get("name"))
	}))
	mux.Handle("/renew", order([]string{"wait"}, func(ctx context.Context, query url.Values) (status.Maintained, error) {
		wait, err := RenewalWait, error(nil)
		if query.Has("wait") {
			wait, err = time.ParseDuration(query.Get("wait"))
		}
		if err != nil || wait <= 0 {
			return status.Maintained{}, errors.New("wait= takes a duration above zero, such as 30s")
		}
		return orders.Renew(ctx, query.Get("name"), wait)
	}))
	mux.HandleFunc("GET /history", func(w http.ResponseWriter, r *http.Request) {
		var since time.Time
		if text := r.URL.Query().Get("since"); text != "" && since.UnmarshalText([]byte(text)) != nil {
			http.Error(w, "since= takes a time such as 2026-12-30T22:00:00Z", http.StatusBadRequest)
			return
		}
		events, err := orders.History(r.URL.Query().Get("name"), since)
		answer(w, events, err)
	})
	return mux
}

// order serves a POST with ?name=NAME, and perhaps the optional parameters. Whoever adds one such as dry_run=true must not get the real thing.
func order[Result any](optional []string, carryOut func(context.Context, url.Values) (Result, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !isPost(w, r) {
			return
		}
		query, err := url.ParseQuery(r.URL.RawQuery)
		isPlain := err == nil && query.Has("name")
		for key, values := range query {
			isPlain = isPlain && len(values) == 1 && (key == "name" || slices.Contains(optional, key))
		}
		if !isPlain {
			http.Error(w, "the query must have name=NAME once, and no parameter that this route doesn't know", http.StatusBadRequest)
			return
		}
		if admitOrder(w, r) {
			result, err := carryOut(r.Context(), query)
			answer(w, result, err)
		}
	})
}

func answer[Result any](w http.ResponseWriter, result Result, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusConflict)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(result) // fails only if the client has gone
}

func ask[Result any](ctx context.Context, c Client, method, path string, query url.Values) (result Result, err error) {
	body, err := c.do(ctx, method, path+"?"+query.Encode())
	if err == nil && json.Unmarshal(body, &result) != nil {
		err = fmt.Errorf("the supervisor's answer can't be read: %.200q", body)
	}
	return result, err
}

// Open lets the traffic pass that an edit has left closed of a connection or a section.
func (c Client) Open(ctx context.Context, name string) (status.Opened, error) {
	return ask[status.Opened](ctx, c, http.MethodPost, "/open", url.Values{"name": {name}})
}

// Suspend ends a connection's tunnels, and keeps it down and closed.
func (c Client) Suspend(ctx context.Context, name string) (status.Maintained, error) {
	return ask[status.Maintained](ctx, c, http.MethodPost, "/suspend", url.Values{"name": {name}})
}

// Resume ends that.
func (c Client) Resume(ctx context.Context, name string) (status.Maintained, error) {
	return ask[status.Maintained](ctx, c, http.MethodPost, "/resume", url.Values{"name": {name}})
}

// Renew negotiates a connection afresh, and fails unless it has new SAs within the wait.
func (c Client) Renew(ctx context.Context, name string, wait time.Duration) (status.Maintained, error) {
	return ask[status.Maintained](ctx, c, http.MethodPost, "/renew", url.Values{"name": {name}, "wait": {wait.String()}})
}

// History lists the events since a time, which may be zero. The name may be empty.
func (c Client) History(ctx context.Context, name string, since time.Time) ([]status.Event, error) {
	return ask[[]status.Event](ctx, c, http.MethodGet, "/history", url.Values{"name": {name}, "since": {since.Format(time.RFC3339Nano)}})
}
