package whack_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

// A server that takes one request at a time sees them in order, and each gets its own whole reply.
func TestPipelinedRequestsKeepTheirOrder(t *testing.T) {
	dir, err := os.MkdirTemp("", "whack") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	client := &whack.Client{Protocol: whack.Relay("unix"), Socket: dir + "/ctl"}
	listener, err := net.Listen("unix", client.Socket)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	// Some replies are longer than a socket's buffer.
	replyTo := func(turn int, request string) string {
		return strings.Repeat(fmt.Sprintln(turn, request), 1+turn%3*30_000)
	}
	go func() {
		for turn := 0; ; turn++ {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			buf := make([]byte, 100)
			n, _ := conn.Read(buf)
			fmt.Fprint(conn, replyTo(turn, string(buf[:n])))
			conn.Close()
		}
	}()
	var requests []whack.Request
	for i := range 30 {
		requests = append(requests, whack.Request{Bytes: fmt.Append(nil, "request ", i)})
	}
	answers := 0
	err = client.DoAll(t.Context(), requests, func(i int, reply whack.Reply) {
		if i != answers || string(reply) != replyTo(i, string(requests[i].Bytes)) {
			t.Errorf("answer %d is for request %d, and begins %.40q", answers, i, reply)
		}
		answers++
	})
	if err != nil || answers != len(requests) {
		t.Errorf("have %d answers and %v", answers, err)
	}
}

// Libreswan 4 may never end its reply to an initiate.
func TestOurOwnInitiateIsOneRequest(t *testing.T) {
	for _, endsReply := range []bool{true, false} {
		dir, err := os.MkdirTemp("", "whack")
		if err != nil {
			t.Fatal(err)
		}
		defer os.RemoveAll(dir)
		client := &whack.Client{Protocol: whacktest.Version("4.10").Protocol, Socket: dir + "/ctl"}
		listener, err := net.Listen(client.Protocol.Network(), client.Socket)
		if err != nil {
			t.Fatal(err)
		}
		defer listener.Close()
		const word = "002 initiating\n"
		go func() { // a second request would never get an answer
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			defer conn.Close()
			_, _ = conn.Read(make([]byte, whack.MaxRequest))
			if fmt.Fprint(conn, word); !endsReply {
				<-t.Context().Done()
			}
		}()
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		if reply, err := client.Submit(ctx, client.Protocol.Request(whack.Initiate, "c", "")); err != nil || reply != word {
			t.Errorf("with a reply that ends: %v, have %q and %v", endsReply, reply, err)
		}
	}
}
