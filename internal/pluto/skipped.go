package pluto

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
)

// This file finds, in what pluto says while it reads its secrets, the keys that it has passed over.
// Its words are never passed on, since they may quote a secret.

var (
	loadingFile = regexp.MustCompile(`^loading secrets from "(.*)"$`)
	aboutALine  = regexp.MustCompile(`^(?:ERROR:? )?"(.+?)" line (\d+): (.*)`)
	unreadFile  = regexp.MustCompile(`could not open "(.+)"|^preshared secrets file "(.+)" nested too deeply`)
	// A mistyped PSK gets the same warning as the lines for private keys that old files still have, and that no version needs.
	unknownKind  = regexp.MustCompile(`^WARNING: ignored unrecognized keyword: (.*)`)
	obsoleteKind = regexp.MustCompile(`(?i)^(RSA|ECDSA|PIN)\b`)
)

// unplaced has the complaints that name neither file nor line, each with its meaning.
var unplaced = map[string]string{
	"expected record boundary in key": "pluto skips a secret that more words follow, on its line or on an indented one: put the secret in quotes, and begin the next in the first column",
	"ignoring malformed INCLUDE":      "pluto skips an include that more words follow, on its line or on an indented one: begin each entry in the first column",
	"unterminated string":             "a quote is not closed on its line: close it",
}

// skippedSecrets has an error for each place at which pluto has skipped something.
func skippedSecrets(reply whack.Reply) (skipped []error) {
	var file string
	var messages []string
	for _, text := range reply.Lines() {
		if match := loadingFile.FindStringSubmatch(text); match != nil {
			file = match[1]
		} else if message := explainSkip(text, file); message != "" {
			messages = append(messages, message)
		}
	}
	// A file in another encoding has a complaint for each of its lines.
	const most = 20
	messages = slices.Compact(messages)
	for _, message := range messages[:min(most, len(messages))] {
		skipped = append(skipped, errors.New(message))
	}
	if len(messages) > most {
		skipped = append(skipped, fmt.Errorf("pluto skips secrets at %d more places", len(messages)-most))
	}
	return skipped
}

// explainSkip is empty for a line that tells of no loss. Pluto doesn't say when it returns from an include, so lastFile may be done with.
func explainSkip(text, lastFile string) string {
	const ask = `compare it with ipsec.secrets(5), or see what "ipsec whack --rereadsecrets" says`
	if match := aboutALine.FindStringSubmatch(text); match != nil {
		if isHarmless(match[3]) {
			return ""
		}
		return fmt.Sprintf("%s:%s: pluto can't read this secret: %s", match[1], match[2], ask)
	}
	if match := unreadFile.FindStringSubmatch(text); match != nil {
		return fmt.Sprintf("%s: pluto can't read this file: %s", match[1]+match[2], ask)
	}
	if strings.HasPrefix(text, "file starts with indentation") {
		return lastFile + ": pluto skips the first entry, because it is indented: begin it in the first column"
	}
	for complaint, meaning := range unplaced {
		if strings.HasPrefix(text, complaint) {
			return fmt.Sprintf("%s, or a file that includes it: %s", lastFile, meaning)
		}
	}
	return ""
}

func isHarmless(complaint string) bool {
	if match := unknownKind.FindStringSubmatch(complaint); match != nil {
		return obsoleteKind.MatchString(match[1])
	}
	return strings.HasPrefix(strings.ToLower(complaint), "warning")
}

// garbledSecrets has the places that pluto skips in silence.
func garbledSecrets(tree *libreswan.Tree) (skipped []error) {
	for _, place := range tree.Garbled() {
		skipped = append(skipped, fmt.Errorf("%s: pluto misreads what follows a byte order mark, a zero byte or a lone carriage return: "+
			"save the file as UTF-8 without that mark, and with Unix line ends", place))
	}
	return skipped
}

// hasReadSecrets reports whether a reply shows that pluto has read its secrets, or has looked for them and found no file.
func hasReadSecrets(reply whack.Reply) bool {
	for _, text := range reply.Lines() {
		if loadingFile.MatchString(text) || strings.HasPrefix(text, "no secrets filename matched ") {
			return true
		}
	}
	return false
}
