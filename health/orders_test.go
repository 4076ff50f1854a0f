package health

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"pluto-supervisor/internal/status"
)

func TestOnlyAPlainPostOpens(t *testing.T) {
	var names []string
	routes := WithOrders(http.NotFoundHandler(), Orders{Open: func(name string) (status.Opened, error) {
		names = append(names, name)
		return status.Opened{}, nil
	}})
	for _, tt := range []struct {
		method, target string
		code           int
	}{
		{http.MethodGet, "/open?name=c", http.StatusMethodNotAllowed},
		{http.MethodPost, "/open", http.StatusBadRequest},
		{http.MethodPost, "/open?name=c&name=d", http.StatusBadRequest},
		{http.MethodPost, "/open?name=c&dry_run=true", http.StatusBadRequest},
		{http.MethodPost, "/open?name=g%2310.0.0.0%2F8", http.StatusOK},
	} {
		answer := httptest.NewRecorder()
		if routes.ServeHTTP(answer, httptest.NewRequest(tt.method, tt.target, nil)); answer.Code != tt.code {
			t.Errorf("%s %s gives %d", tt.method, tt.target, answer.Code)
		}
	}
	if !slices.Equal(names, []string{"g#10.0.0.0/8"}) {
		t.Errorf("opened %q", names)
	}
}
