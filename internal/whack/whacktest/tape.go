package whacktest

import (
	"context"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
)

// A Tape is what one build's whack and addconn have sent and printed, by their arguments. It plays their part in a calibration.
// What they refused is not on it.
type Tape struct {
	Socket string `json:"socket"`
	// Sent has addconn's under its arguments and the text of its config.
	// A command that was run more than once has each run, since a client's own addresses differ between them.
	Sent  map[string][][]Request `json:"sent"`
	Texts map[string]string      `json:"printed"`

	// live, while the tape is being recorded, are the real programs.
	live whack.Clients
	// played, during a calibration, counts the uses of each command.
	played map[string]int
}

// commands are those that tests send, beyond what calibration asks for.
var commands = []string{
	"--name c --psk --encrypt --host 198.18.0.1 --to --host 198.18.0.2",
	"--name c --delete", "--name c --route", "--name c --unroute", "--name c --terminate",
	"--name c --initiate", "--name c --initiate --asynchronous", "--name c --initiate --asynchronous --remote-host 2001:db8::1",
	"--debug base", "--ddos-auto", "--global-redirect-to 192.0.2.7", "--deletestate 1", "--fipsstatus",
	"--name c --deleteid", "--name c --deleteuser", "--crash 198.18.0.2", "--crash 2001:db8::1",
}

// section is a config with the one connection "c".
func section(auto libreswan.Auto) string {
	return "conn c\n\tleft=198.18.0.1\n\tright=198.18.0.2\n\tauthby=secret\n\tauto=" + string(auto) + "\n"
}

// Record makes the tape of real programs. It fails if they can't be calibrated.
func Record(ctx context.Context, live whack.Clients) (*Tape, error) {
	tape := &Tape{Socket: live.SocketType(), Sent: map[string][][]Request{}, Texts: map[string]string{}, live: live}
	if _, err := whack.Learn(ctx, tape); err != nil {
		return nil, err
	}
	for _, command := range commands {
		if _, err := tape.Whack(ctx, strings.Fields(command)); err != nil {
			return nil, err
		}
	}
	for _, auto := range []libreswan.Auto{libreswan.AutoAdd, libreswan.AutoRoute, libreswan.AutoStart} {
		if _, err := tape.Config(ctx, section(auto), "--autoall"); err != nil {
			return nil, err
		}
	}
	return tape, nil
}

// calibrate plays the tape from its start.
func (t Tape) calibrate() (*whack.Protocol, error) {
	t.played = map[string]int{}
	return whack.Learn(context.Background(), &t)
}

// Whack implements whack.Clients.
func (t *Tape) Whack(ctx context.Context, args libreswan.Args) ([][]byte, error) {
	return t.requests("whack "+strings.Join(args, " "), func() ([][]byte, error) { return t.live.Whack(ctx, args) })
}

// Config implements whack.Clients.
func (t *Tape) Config(ctx context.Context, text string, args ...string) ([][]byte, error) {
	return t.requests("addconn "+strings.Join(args, " ")+"\n"+text, func() ([][]byte, error) { return t.live.Config(ctx, text, args...) })
}

func (t *Tape) requests(command string, run func() ([][]byte, error)) (requests [][]byte, err error) {
	if t.live != nil {
		if requests, err = run(); err == nil {
			var sent []Request
			for _, r := range requests {
				sent = append(sent, r)
			}
			t.Sent[command] = append(t.Sent[command], sent)
		}
		return requests, err
	}
	runs, ok := t.Sent[command]
	if !ok {
		return nil, fmt.Errorf("the tape lacks %q: the build has refused it, or the tape must be recorded again", command)
	}
	turn := t.played[command]
	if t.played != nil {
		t.played[command]++
	}
	for _, r := range runs[turn%len(runs)] {
		requests = append(requests, append([]byte(nil), r...))
	}
	return requests, nil
}

// Printed implements whack.Clients.
func (t *Tape) Printed(ctx context.Context, args ...string) (string, error) {
	command := "whack " + strings.Join(args, " ")
	if t.live != nil {
		t.Texts[command], _ = t.live.Printed(ctx, args...) // a list of options comes with any exit code
	}
	return t.Texts[command], nil
}

// SocketType implements whack.Clients.
func (t *Tape) SocketType() string { return t.Socket }

// Program implements whack.Clients.
func (t *Tape) Program() ([]byte, error) { return fmt.Append(nil, t.Sent["whack --status"]), nil }

// A Request is mostly zeros. As text it is hex, with "+N" for a run of N zero bytes.
type Request []byte

var zerosPattern = regexp.MustCompile(`\x00{4,}`)

// MarshalText implements encoding.TextMarshaler.
func (r Request) MarshalText() ([]byte, error) {
	var words []string
	from := 0
	for _, zeros := range zerosPattern.FindAllIndex(r, -1) {
		words = append(words, hex.EncodeToString(r[from:zeros[0]]), fmt.Sprint("+", zeros[1]-zeros[0]))
		from = zeros[1]
	}
	words = append(words, hex.EncodeToString(r[from:]))
	return []byte(strings.TrimSpace(strings.Join(words, " "))), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Request) UnmarshalText(text []byte) (err error) {
	*r = nil
	for word := range strings.FieldsSeq(string(text)) {
		if strings.HasPrefix(word, "+") {
			var zeros int
			zeros, err = strconv.Atoi(word)
			*r = append(*r, make([]byte, zeros)...)
		} else {
			*r, err = hex.AppendDecode(*r, []byte(word))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
