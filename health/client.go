package health

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"pluto-supervisor/internal/rundir"
)

// A Client asks the supervisor of a run directory.
type Client struct {
	Dir rundir.Dir
}

// answerLimit is for the routes that answer from memory.
const answerLimit = 10 * time.Second

func (c Client) do(ctx context.Context, method, path string) ([]byte, error) {
	if method == http.MethodGet {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, answerLimit)
		defer cancel()
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://supervisor"+path, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{DialContext: c.dial, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if unreached, ok := errors.AsType[unreachedError](err); ok {
		return nil, unreached
	}
	if err != nil {
		return nil, fmt.Errorf("the supervisor in %s did not answer: %w", c.Dir, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = errors.New(strings.TrimSpace(string(body)))
	}
	return body, err
}

func (c Client) howToStart() string {
	if c.Dir == rundir.Default && hostHasSystemd() {
		return `see "systemctl status ipsec", and once the package is installed run "systemctl restart ipsec"`
	}
	return `start one with "pluto-supervisor run"`
}

// An unreachedError says all that there is to say.
type unreachedError struct{ error }

func (c Client) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.Dir.API())
	if errors.Is(err, fs.ErrPermission) {
		return nil, unreachedError{fmt.Errorf("no access to %s: run this as root", c.Dir.API())}
	}
	if err != nil {
		return nil, unreachedError{fmt.Errorf("no supervisor answers in %s: %s, or name its directory with --rundir", c.Dir, c.howToStart())}
	}
	return conn, nil
}

// Status returns the supervisor's own JSON, which may have fields that this release doesn't know.
func (c Client) Status(ctx context.Context) ([]byte, error) {
	return c.do(ctx, http.MethodGet, "/status")
}

// Probe returns why the supervisor is not live, ready or converged, having waited that long for it to be so.
func (c Client) Probe(ctx context.Context, probe string, wait time.Duration) error {
	for deadline := time.Now().Add(wait); ; time.Sleep(min(50*time.Millisecond, time.Until(deadline))) {
		if _, err := c.do(ctx, http.MethodGet, probePaths[probe]); err == nil || !time.Now().Before(deadline) {
			return err
		}
	}
}

// Restart replaces pluto, and returns when the new one is ready.
func (c Client) Restart(ctx context.Context) error {
	_, err := c.do(ctx, http.MethodPost, "/restart")
	return err
}

func hostHasSystemd() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}
