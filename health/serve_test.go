package health

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/status"
)

func TestStalledClientsDoNotSilenceTheProbes(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer Serve(listener, Handler(NewBoard("test"), nil), MaxConnections, hclog.NewNullLogger())()
	var stallers []net.Conn
	for i := range 3 * MaxConnections {
		conn, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		fmt.Fprint(conn, []string{"GET /livez HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n", "GET /liv", ""}[i%3])
		stallers = append(stallers, conn)
	}
	// Waiting for the stallers' own timeouts would take three rounds of five seconds.
	client := http.Client{Timeout: 10 * time.Second}
	var probes sync.WaitGroup
	for range 8 {
		probes.Go(func() {
			response, err := client.Get("http://" + listener.Addr().String() + "/livez")
			if err != nil || response.StatusCode != http.StatusOK {
				t.Errorf("have %v, %v", response, err)
				return
			}
			response.Body.Close()
		})
	}
	probes.Wait()
	if err := stallers[0].SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	if _, err := io.ReadAll(stallers[0]); os.IsTimeout(err) {
		t.Error("the oldest staller is still connected")
	}
}

func TestAnOrderGetsItsAnswerInACrowd(t *testing.T) {
	const limit = 8
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	begun, finish := make(chan struct{}), make(chan struct{})
	work := func() {
		begun <- struct{}{}
		<-finish
	}
	restart := func(context.Context) error { work(); return nil }
	reload := func(context.Context, status.ReloadOptions) status.Reload { work(); return status.Reload{} }
	defer Serve(listener, WithReload(Handler(NewBoard("test"), restart), reload), limit, hclog.NewNullLogger())()
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}
	want := func(method, path string, code int) {
		request, _ := http.NewRequestWithContext(t.Context(), method, "http://"+listener.Addr().String()+path, nil)
		response, err := client.Do(request)
		if err != nil {
			t.Errorf("%s: %v", path, err)
			return
		}
		response.Body.Close()
		if response.StatusCode != code {
			t.Errorf("%s: want %d, have %s", path, code, response.Status)
		}
	}
	var orders sync.WaitGroup
	for _, path := range []string{"/restart", "/reload", "/restart", "/reload"} {
		orders.Go(func() { want(http.MethodPost, path, http.StatusOK) })
		<-begun
	}
	for range 2 * limit {
		conn, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
	}
	want(http.MethodGet, "/livez", http.StatusOK)
	if !t.Failed() {
		want(http.MethodPost, "/restart", http.StatusServiceUnavailable)
	}
	close(finish)
	orders.Wait()
}
