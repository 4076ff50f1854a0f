package whack

import (
	"context"
	"regexp"
	"strings"
)

// This file finds where a stranger's text ends in a listing. Libreswan 4.6 to 5.4 print a peer's ID and an XAUTH user's name as
// they came, newlines included, and a stream socket doesn't show where one of pluto's messages ends. So nothing in such a text
// can be taken for its end. Each end is found from what pluto itself puts behind the text, and from the text's greatest length.

const (
	// LongestMessage is the size of pluto's buffer for one message, to a client or to its log.
	LongestMessage  = 1024
	longestUserName = 127
)

// listsStrangers are the questions whose replies have such text.
const listsStrangers = Status | ShowStates | TrafficStatus | ConnectionStatus

// wasCutShort recognises the dots with which pluto ends a message that has not fitted its buffer.
func wasCutShort(line string) bool { return strings.HasSuffix(line, "...") }

// toPeerIDPattern matches a connection's ends up to the bracket that opens the peer's ID. One behind a dot or a dash is an IPv6 address's.
var toPeerIDPattern = regexp.MustCompile(`^(?:[^\[]|\[(?:\\.|[^\]\\])*\])*?\.\.\.[^;]*?[^.\-]\[`)

// withoutPeerID takes the peer's ID out of a connection's ends. There pluto escapes its newlines, and not its brackets.
// Pluto puts no bracket behind it, so the last one closes it.
func withoutPeerID(ends string) string {
	opened, closed := len(toPeerIDPattern.FindString(ends)), strings.LastIndex(ends, "]")
	if opened == 0 || closed < opened {
		return ends
	}
	return ends[:opened-1] + ends[closed+1:]
}

// tellsOfIDs recognises the detail of a connection that ends with the peer's ID.
func tellsOfIDs(detail string) bool { return strings.HasPrefix(detail, " our idtype: ") }

// cutIDs takes that detail off the rest of a listing, along with those of the same connection that begin within one message's length.
// Pluto always puts some behind the ID, so the last of them is pluto's own, whatever the ID imitates. And the next connection's ID
// can't imitate it, being more than that length away.
func cutIDs(text, prefix string, coded bool) (details, rest string) {
	reach, last := len("000 ")+LongestMessage, 0
	for at := 0; at <= reach && at < len(text); {
		_, line, after := cutLine(text[at:], coded)
		if strings.HasPrefix(line, prefix) {
			last = len(text) - len(after)
		}
		at = len(text) - len(after)
	}
	return text[:last], text[last:]
}

var (
	// userPattern matches the line with a Child SA's SPIs, up to the user's name with which it ends.
	userPattern        = regexp.MustCompile(`(?s)^#(\d+): .*? Traffic:[^"]*? username=`)
	trafficUserPattern = regexp.MustCompile(`(?m)^(?:\d{3} )?#(\d+): .*?, username=`)
)

// findUser gives a Child SA's serial number, and its line up to the user's name, if it has one.
func findUser(line string) (serial, toUser string, found bool) {
	if !strings.Contains(line, " username=") {
		return "", "", false
	}
	m := userPattern.FindStringSubmatch(line)
	if m == nil {
		return "", "", false
	}
	return m[1], m[0], true
}

// userNames has the rest of pluto's traffic status from each user's name on, by the Child SA's serial number.
// A serial has several only if one name imitates another's line.
type userNames map[string][]string

func userNamesIn(traffic Reply) userNames {
	users, text := userNames{}, string(traffic)
	for _, at := range trafficUserPattern.FindAllStringSubmatchIndex(text, -1) {
		serial := text[at[2]:at[3]]
		users[serial] = append(users[serial], text[at[1]:])
	}
	return users
}

// skip takes the rest of a listing from a user's name on, and returns what follows that name's line. Here a newline follows the name,
// and in the traffic status a comma, so the name is what both have in common. If the SA has ended between the two listings,
// skip leaves out all that could be a part of the name. That end brings another poll.
func (users userNames) skip(serial, text string) string {
	reach := text[:min(len(text), longestUserName+1)]
	last := strings.LastIndex(reach, "\n")
	for end := last; end >= 0; end = strings.LastIndex(reach[:end], "\n") {
		for _, other := range users[serial] {
			if strings.HasPrefix(other, text[:end]+", type=") {
				return text[end+1:]
			}
		}
	}
	if last < 0 { // another Libreswan may allow longer names
		_, rest, _ := strings.Cut(text, "\n")
		return rest
	}
	return text[last+1:]
}

// ReadListing asks pluto for a listing, and for its traffic status too if the listing names users.
func ReadListing(ctx context.Context, op Op, ask func(context.Context, Op) (Reply, error)) (Listing, error) {
	reply, err := ask(ctx, op)
	var traffic Reply
	if err == nil && strings.Contains(string(reply), " username=") {
		traffic, err = ask(ctx, TrafficStatus)
	}
	return parseListing(reply, userNamesIn(traffic)), err
}
