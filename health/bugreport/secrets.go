package bugreport

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"pluto-supervisor/internal/bounded"
)

// No file of a report is made from the secrets. But people note keys in a config's comments, and scripts print them.
// So each secret that the secrets files have is also looked for in all of the report.

// A secret is in quotes, or a number in hex or base 64. Its closing quote may be what the writer forgot.
var secretPattern = regexp.MustCompile(`"([^"\n]+)"?|'([^'\n]+)'?|\b0[xs]([\w+/=]+)`)

// secretsIn finds them, in lines that are commented out too.
func secretsIn(text string) (secrets []string) {
	// Anything shorter would be found all over the report, and so give itself away.
	const shortest = 4
	for line := range strings.Lines(text) {
		// Before the colon are the identities, which may be in quotes too.
		if at := kindPattern.FindStringIndex(line); at != nil {
			line = line[at[1]:]
		}
		for _, m := range secretPattern.FindAllStringSubmatch(line, -1) {
			if secret := strings.TrimSpace(m[1] + m[2] + m[3]); len(secret) >= shortest {
				secrets = append(secrets, secret)
			}
		}
	}
	return secrets
}

var kindPattern = regexp.MustCompile(`(?i):\s*(?:PSK|XAUTH|PPKS?)\b`)

func blankingSecretsOf(paths []string) *strings.Replacer {
	var secrets []string
	for _, path := range paths {
		text, _ := bounded.Included.Read(path) // one that we can't read has nothing to look for
		secrets = append(secrets, secretsIn(string(text))...)
	}
	// One secret may begin with another.
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, secret := range secrets {
		pairs = append(pairs, secret, "(secret)")
	}
	return strings.NewReplacer(pairs...)
}
