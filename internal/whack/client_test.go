package whack_test

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"pluto-supervisor/internal/whack"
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
