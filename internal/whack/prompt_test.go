package whack

import (
	"io"
	"net"
	"os"
	"testing"
)

func TestTheWordsOfAPromptInAListingAreNoPrompt(t *testing.T) {
	dir, err := os.MkdirTemp("", "whack") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	client := &Client{Protocol: Relay("unix"), Socket: dir + "/ctl"}
	listener, err := net.Listen("unix", client.Socket)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	for op, want := range map[Op]bool{Initiate: true, Status: false, ShowStates: false} {
		call, err := client.send(t.Context(), Request{Ops: op, Bytes: []byte("request")}, true)
		if err != nil {
			t.Fatal(err)
		}
		_, err = io.WriteString(call.hearing(io.Discard), "040 prompt for Username:\n")
		if call.Close(); err != nil || call.prompted != want {
			t.Errorf("%v: prompted: %v, %v", op, call.prompted, err)
		}
	}
}
