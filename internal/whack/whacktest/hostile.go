package whacktest

import (
	"math/rand/v2"
	"strings"
)

// marks are the pieces of pluto's syntax, and the words that mean something to its readers.
var marks = []string{
	"\n", "\n", "\n000 ", "\n021 ", "\n| ", `"`, `": `, `" #9: `, "'", "[", "]", `\`, `\n`, "...", "===", "---", "; ", ": | ", "<", ">", "\xff",
	"]===10.2.0.0/28; erouted; ", `": 192.0.2.1...192.0.2.88; unrouted; `, ", type=ESP", " username=", " Traffic: ", `" line 1: `,
	"FATAL", "\nFATAL ERROR: ", "ABORT: ASSERTION FAILED: ", "ERROR: ", " SA proposals (", "established", "Child SA", "NO_PROPOSAL_CHOSEN",
	"\n000 interface eth9 UDP 192.0.2.77:500\n", "\n000 10.1.0.0/28 -0-> 10.2.0.0/28 => %pass\n", "\n000 nhelpers=0, shuntlifetime=1s\n",
	"\n000 \"forged\": 192.0.2.1...192.0.2.88; unrouted;\n", "\n000 #9: \"first\":500 NEW_CHILD_I1 (sent); idle;\n", " esp.1@192.0.2.9 ",
	"\n\"first\" #2: authentication failed\n", "\n\"first\" #2: deleting IKE SA (sent IKE_AUTH request)\n",
	"\n\"second\" #4: initiator established IKE SA\n", "\n\"absent\" #1: initiating IKEv2 connection\n",
}

// Hostile makes a text that a stranger may send as an ID or a name, of those marks and of lines that pluto has really said.
func Hostile(random *rand.Rand, lines []string, longest int) string {
	var text strings.Builder
	for range 1 + random.IntN(8) {
		switch random.IntN(5) {
		case 0:
			text.WriteString("\n" + lines[random.IntN(len(lines))])
		case 1:
			text.WriteString(strings.Repeat("x", random.IntN(longest/4)))
		default:
			text.WriteString(marks[random.IntN(len(marks))])
		}
	}
	return text.String()[:min(text.Len(), longest)]
}

// Fitted is a message as it leaves pluto's buffer: it ends at a zero byte, and with dots if it is too long.
func Fitted(message string) string {
	const longest = 1023
	if message, _, _ = strings.Cut(message, "\x00"); len(message) > longest {
		return message[:longest-len("...")] + "..."
	}
	return message
}
