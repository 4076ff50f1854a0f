package libreswan

import (
	"path/filepath"
	"regexp"
	"strings"
)

var (
	// Secrets files take the word in any case, and three kinds of quotes. Config files take double quotes, and on 5.2 braces.
	includeLine = regexp.MustCompile("^\\s*(?i:include)(?:\\s*(?:\"([^\"]+)\"|'([^']+)'|`([^`]+)`)|\\s+(\\{.*\\}\\S*|\\S+))")
	innerBraces = regexp.MustCompile(`\{([^{}]*)\}`)
	bracketed   = regexp.MustCompile(`\[[!^]?\]?(?:\[:[a-z]+:\]|[^]/])*\]`)
)

// included gives patterns for filepath.Glob that cover all the files which a line of the file at path includes, in a config or
// a secrets file of any version. They may cover more, since a look too many does no harm.
func included(path, line string) []string {
	if word := strings.TrimSpace(line); word == "" || word[0] != 'i' && word[0] != 'I' {
		return nil // which spares the pattern nearly all lines of a long file
	}
	match := includeLine.FindStringSubmatch(line)
	if match == nil {
		return nil
	}
	var patterns []string
	for _, pattern := range withAlternatives(strings.Join(match[1:], "")) {
		// Go knows neither [!a] nor [[:digit:]].
		pattern = bracketed.ReplaceAllLiteralString(pattern, "?")
		// A relative name starts from the working directory in a config file, and from the file's own in a secrets file.
		if patterns = append(patterns, pattern); !filepath.IsAbs(pattern) {
			patterns = append(patterns, filepath.Join(filepath.Dir(path), pattern))
		}
	}
	return patterns
}

// withAlternatives adds what {a,b} stands for in a config file on 4.10.
func withAlternatives(pattern string) []string {
	const most = 1024
	all := []string{pattern}
	for i := 0; i < len(all) && len(all) < most; i++ {
		if at := innerBraces.FindStringSubmatchIndex(all[i]); at != nil {
			for alternative := range strings.SplitSeq(all[i][at[2]:at[3]], ",") {
				all = append(all, all[i][:at[0]]+alternative+all[i][at[1]:])
			}
		}
	}
	return all
}
