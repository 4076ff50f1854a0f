package whack

import (
	"bytes"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// PromptLimit is how long a client may leave one of XAUTH's prompts unanswered. It is less than any silence that counts as a hang.
const PromptLimit = 100 * time.Second

// A prompt is pluto's question for a user name or a password. Pluto waits for the answer with its whole event loop, so it answers
// no probe meanwhile. That is the client's doing and no hang: it is ended by giving up on the client, which costs nobody else anything.
type prompt struct {
	mu sync.Mutex
	// giveUp is set while the prompt is open.
	giveUp *time.Timer
}

// endsInPrompt goes by the words, since the codes differ between versions.
func endsInPrompt(reply []byte) bool {
	return bytes.HasSuffix(reply, []byte("prompt for Username:\n")) || bytes.HasSuffix(reply, []byte("prompt for Password:\n"))
}

// open begins the wait for an answer on a call's socket.
func (p *prompt) open(client *Client, socket *os.File) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.giveUp != nil {
		return
	}
	client.prompts.Add(1)
	p.giveUp = time.AfterFunc(PromptLimit, func() {
		// Pluto reads an empty answer, and tells the client that it has given up. A socket that is closed has the same effect.
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
		}
	})
}

func (p *prompt) close(client *Client) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.giveUp != nil {
		p.giveUp.Stop()
		p.giveUp = nil
		client.prompts.Add(-1)
	}
}

// Prompting reports whether pluto is waiting for a client to answer a prompt.
func (c *Client) Prompting() bool { return c.prompts.Load() > 0 }
