package whack_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

// In the recordings, the peer of the template's instance is "@caller". The plan, the status and the metrics know pluto's
// listing only as a Listing, so a text that changes nothing in that changes nothing in them.

// messagesOf gives a build's status without the codes.
func messagesOf(b *whacktest.Build) (messages []string) {
	for _, text := range whack.Reply(b.File("status.txt")).Lines() {
		messages = append(messages, text)
	}
	return messages
}

// escaped is an ID as pluto puts it among a connection's ends.
func escaped(id string) string {
	var text strings.Builder
	for _, c := range []byte(id) {
		switch {
		case c == '\n':
			text.WriteString(`\n`)
		case c < ' ' || c > '~':
			fmt.Fprintf(&text, `\%o`, c)
		default:
			text.WriteByte(c)
		}
	}
	return text.String()
}

// listedWith reads a status in which the caller has that ID, and each Child SA that user. It reports whether pluto would cut the instance's ends short.
func listedWith(t *testing.T, messages []string, id, user string) (_ whack.Listing, cutShort bool) {
	t.Helper()
	replies := map[whack.Op]*strings.Builder{whack.Status: {}, whack.TrafficStatus: {}}
	// The code differs between versions, and the recordings of 5.x lack it.
	code := []string{"000 ", "002 "}[len(id)%2]
	say := func(op whack.Op, message string) { replies[op].WriteString(code + whacktest.Fitted(message) + "\n") }
	user, _, _ = strings.Cut(user[:min(len(user), 127)], "\x00")
	for _, message := range messages {
		switch ofInstance := strings.HasPrefix(message, `"template"[1]`); {
		case ofInstance && strings.Contains(message, "[@caller]"):
			message = strings.Replace(message, "@caller", "@"+escaped(id), 1)
			cutShort = whacktest.Fitted(message) != message
		case ofInstance:
			message = strings.Replace(message, "@caller", "@"+id, 1)
		case strings.Contains(message, " Traffic: ") && user != "":
			subject, _, _ := strings.Cut(message, " esp.")
			say(whack.TrafficStatus, subject+", username="+user+", type=ESP, add_time=1, inBytes=0, outBytes=0")
			message += "username=" + user
		}
		say(whack.Status, message)
	}
	ask := func(_ context.Context, op whack.Op) (whack.Reply, error) {
		return whack.Reply(replies[op].String()), nil
	}
	listing, err := whack.ReadListing(t.Context(), whack.Status, ask)
	if err != nil {
		t.Fatal(err)
	}
	return listing, cutShort
}

func wantSameListing(t *testing.T, messages []string, plain whack.Listing, id, user string) {
	t.Helper()
	have, cutShort := listedWith(t, messages, id, user)
	want := plain
	if cutShort { // the instance alone pays for that, with its ends
		want.Connections = slices.Clone(plain.Connections)
		c := &want.Connections[slices.IndexFunc(want.Connections, func(c whack.Connection) bool { return c.Instance })]
		c.Local, c.Remote, c.Parsed, c.Routed, c.Tunnelled = whack.End{}, whack.End{}, false, false, false
	}
	if !reflect.DeepEqual(want, have) {
		diff := cmp.Diff(want, have, cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}))
		t.Fatalf("with the ID %q and the user %q:\n%s", id, user, diff)
	}
}

func TestNoIDOrUserChangesAListing(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		messages, random := messagesOf(b), rand.New(rand.NewPCG(1, 2))
		plain := whack.ParseListing(whack.Reply(b.File("status.txt")))
		var lines, ofInstance []string
		for _, message := range messages {
			if strings.HasPrefix(message, `"`) || strings.HasPrefix(message, "#") {
				lines = append(lines, "000 "+message)
			}
			if strings.HasPrefix(message, `"template"[1]`) {
				ofInstance = append(ofInstance, "000 "+message)
			}
		}
		wantSameListing(t, messages, plain, "x\n000 \"first\": 192.0.2.1...192.0.2.88; unrouted; x", "")
		wantSameListing(t, messages, plain, "caller", "bob")
		wantSameListing(t, messages, plain, "]===10.2.0.0/28; erouted; "+strings.Repeat("\x01", 600), "")
		for range 60 {
			wantSameListing(t, messages, plain, whacktest.Hostile(random, lines, 255), whacktest.Hostile(random, lines, 127))
			wantSameListing(t, messages, plain, whacktest.Hostile(random, ofInstance, 1500), "")
		}
	})
}

// One peer's ID must be out of the reach of the one before it, or it could imitate the end of that one's details.
func TestIDsAreMoreThanAMessageApart(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		between := strings.Split(strings.Join(messagesOf(b), "\n"), " our idtype: ")
		if len(between) < 3 {
			t.Fatalf("have %d lines with IDs", len(between)-1)
		}
		for _, text := range between[1 : len(between)-1] {
			// What counts is the least that pluto prints, with names of one letter.
			short := strings.NewReplacer("absent", "c", "first", "c", "second", "c", "named", "c", "template", "c").Replace(text)
			if len(short) <= whack.LongestMessage+len("000 ") {
				t.Errorf("only %d bytes lie between two IDs:\n%s", len(short), short)
			}
		}
	})
}

func TestAUserWhoHasGoneBetweenTwoListingsForgesNothing(t *testing.T) {
	const reply = `000 #2: "t"[1] 192.0.2.2:500 STATE_QUICK_R2 (IPsec SA established); idle;
000 #2: "t"[1] 192.0.2.2 esp.1@192.0.2.2 esp.2@192.0.2.1 Traffic: ESPin=0B username=x esp.3@192.0.2.9
000 #9: "c":500 NEW_CHILD_I1 (sent); idle;
`
	if states := whack.ParseListing(reply).States; len(states) != 1 || len(states[0].SAs) != 2 {
		t.Errorf("have %+v", states)
	}
}

func TestEachBuildCanBeAskedForItsTraffic(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		r, err := b.Protocol.Parse(b.Protocol.Request(whack.TrafficStatus, "", "").Bytes)
		if err != nil || r.Ops != whack.TrafficStatus {
			t.Errorf("have %v, %v", r.Ops, err)
		}
	})
}

func FuzzStrangersInAListing(f *testing.F) {
	f.Add(uint8(0), "x\n000 \"first\": 192.0.2.1...192.0.2.88; unrouted; x", "x\n000 #9: \"first\":500 NEW_CHILD_I1 (sent);")
	f.Add(uint8(3), "]===10.2.0.0/28; erouted; \n000 \"template\"[1]:   aliases: first", "x, type=ESP\n000 #3: x, username=y")
	f.Fuzz(func(t *testing.T, build uint8, id, user string) {
		b := whacktest.Builds()[int(build)%len(whacktest.Builds())]
		wantSameListing(t, messagesOf(b), whack.ParseListing(whack.Reply(b.File("status.txt"))), id, user)
	})
}
