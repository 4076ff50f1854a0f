package health

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"pluto-supervisor/internal/status"
)

// WithReload adds POST /reload to the other routes.
func WithReload(others http.Handler, reload func(context.Context, status.ReloadOptions) status.Reload) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/reload" {
			others.ServeHTTP(w, r)
			return
		}
		if !isPost(w, r) {
			return
		}
		options, err := optionsIn(r.URL.RawQuery)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		if !admitOrder(w, r) {
			return
		}
		result := reload(r.Context(), options)
		w.Header().Set("Content-Type", "application/json")
		if len(result.Refused)+len(result.Failed) > 0 {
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

// optionsIn takes nothing that it doesn't know, since a mistyped dry run must not pass for a real one.
func optionsIn(query string) (options status.ReloadOptions, err error) {
	for parameter := range strings.FieldsFuncSeq(query, func(r rune) bool { return r == '&' }) {
		switch text, isWait := strings.CutPrefix(parameter, "wait="); {
		case parameter == "dry_run=true":
			options.DryRun = true
		case parameter == "revert=true":
			options.Revert = true
		case isWait:
			if options.Wait, err = time.ParseDuration(text); err != nil || options.Wait <= 0 {
				return options, errors.New("wait= takes a duration above zero, such as 30s")
			}
		default:
			return options, errors.New("the only parameters are dry_run=true, wait=DURATION and revert=true")
		}
	}
	return options, options.Check()
}

func queryOf(options status.ReloadOptions) string {
	var parameters []string
	if options.DryRun {
		parameters = append(parameters, "dry_run=true")
	}
	if options.Wait > 0 {
		parameters = append(parameters, fmt.Sprintf("wait=%dns", options.Wait))
	}
	if options.Revert {
		parameters = append(parameters, "revert=true")
	}
	return strings.Join(parameters, "&")
}

// Reload applies the config's files, and returns when that is in force. What was refused or has failed is in the result, and is no error.
func (c Client) Reload(ctx context.Context, options status.ReloadOptions) (result status.Reload, err error) {
	path := "/reload?" + queryOf(options)
	body, err := c.do(ctx, http.MethodPost, path)
	if json.Unmarshal(body, &result) == nil {
		return result, nil
	}
	if err == nil {
		err = fmt.Errorf("the supervisor's answer can't be read: %.200q", body)
	}
	return status.Reload{}, err
}
