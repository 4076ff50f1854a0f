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

// Libreswan 4 may never end its reply to an initiate, and Libreswan 5 may end it without a word.
func TestOurOwnInitiateIsOneRequest(t *testing.T) {
	const words = "002 initiating\n"
	for _, tt := range []struct {
		reply whack.Reply
		ends  bool
	}{{words, true}, {words, false}, {"", true}} {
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
		go func() { // a second request would never get an answer
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			defer conn.Close()
			_, _ = conn.Read(make([]byte, whack.MaxRequest))
			if fmt.Fprint(conn, tt.reply); !tt.ends {
				<-t.Context().Done()
			}
		}()
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		var replies []whack.Reply
		requests := []whack.Request{client.Protocol.Request(whack.Initiate, "c", "")}
		err = client.DoAll(ctx, requests, func(_ int, reply whack.Reply) { replies = append(replies, reply) })
		if err != nil || len(replies) != 1 || replies[0] != tt.reply {
			t.Errorf("%+v: have %q and %v", tt, replies, err)
		}
	}
}
