package libreswan

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// This file finds the files that an include line names, by the rules of the C library's glob, which Libreswan uses.

var (
	// Each group is one way to write the pattern. Libreswan 5 takes braces around all of it for quotes.
	configInclude = regexp.MustCompile(`^include(?:[ \t]*"([^"\n]*)"|[ \t]+([^" \t\n]+))`)
	bracedInclude = regexp.MustCompile(`^include[ \t]+\{([^"\n]*)\}(?:[ \t\n]|$)`)
	// Secrets files take the word in any case, and three kinds of quotes.
	secretsInclude = regexp.MustCompile("^\\s*(?i:include)(?:\\s*(?:\"([^\"]+)\"|'([^']+)'|`([^`]+)`)|\\s+(\\S+))")

	innerBraces = regexp.MustCompile(`\{([^{}]*)\}`)
	// A bracket is an escaped character, a set of characters, or a [ that begins no set.
	bracket   = regexp.MustCompile(`\\.|\[[!^]?\]?(?:\[:[a-z]+:\]|[^]/])*\]|\[`)
	setMember = regexp.MustCompile(`\[:[a-z]+:\]|[^\\]-[^\\]|\\?.`)
)

var characterClasses = map[string]string{
	"[:alnum:]": "0-9A-Za-z", "[:alpha:]": "A-Za-z", "[:blank:]": " \t", "[:cntrl:]": "\x01-\x1f\x7f", "[:digit:]": "0-9", "[:graph:]": "!-~",
	"[:lower:]": "a-z", "[:print:]": " -~", "[:punct:]": "!-/:-@[-`{-~", "[:space:]": " \t-\r", "[:upper:]": "A-Z", "[:xdigit:]": "0-9A-Fa-f",
}

// patternIn gives the place of the pattern in an include line, and reports whether the line is one.
func patternIn(line string, forms ...*regexp.Regexp) (begin, end int, found bool) {
	if word := strings.TrimLeft(line, " \t"); word == "" || word[0] != 'i' && word[0] != 'I' {
		return 0, 0, false // which spares the expressions nearly all lines of a long file
	}
	for _, form := range forms {
		groups := form.FindStringSubmatchIndex(line)
		for i := 2; i < len(groups); i += 2 {
			if groups[i] >= 0 {
				return groups[i], groups[i+1], true
			}
		}
	}
	return 0, 0, false
}

// configPatternIn is patternIn for a config file.
func configPatternIn(line string, expandsBraces bool) (begin, end int, found bool) {
	if expandsBraces {
		return patternIn(line, configInclude)
	}
	return patternIn(line, bracedInclude, configInclude)
}

// absolutePattern starts a relative pattern from dir. The result has no "..", which behind a symlink doesn't undo the step before it.
func absolutePattern(pattern, dir string) string {
	if !strings.HasPrefix(strings.TrimLeft(pattern, "{"), "/") {
		pattern = dir + "/" + pattern
	}
	const parent = "/../"
	if at := strings.LastIndex(pattern, parent); at >= 0 {
		if resolved, err := filepath.EvalSymlinks(pattern[:at+len(parent)]); err == nil {
			pattern = resolved + "/" + pattern[at+len(parent):]
		}
	}
	return filepath.Clean(pattern)
}

// searchedDir is the directory in which the first wildcard of an absolute pattern applies. It is empty if there is no such directory.
func searchedDir(pattern string) string {
	wildcard := strings.IndexAny(pattern, `*?[{\`)
	if wildcard < 0 {
		return ""
	}
	dir, _ := filepath.Split(pattern[:wildcard])
	if _, err := os.Stat(dir); err != nil { // its final slash fits only a directory
		return ""
	}
	return dir
}

// alternatives lists what {a,b} stands for in a pattern.
func alternatives(pattern string) (plain []string) {
	const most = 1024
	for queue := []string{pattern}; len(queue) > 0 && len(queue)+len(plain) < most; queue = queue[1:] {
		next := queue[0]
		at := innerBraces.FindStringSubmatchIndex(next)
		if at == nil {
			if next = filepath.Join("/", next); !slices.Contains(plain, next) {
				plain = append(plain, next)
			}
			continue
		}
		for alternative := range strings.SplitSeq(next[at[2]:at[3]], ",") {
			queue = append(queue, next[:at[0]]+alternative+next[at[1]:])
		}
	}
	return plain
}

// matching lists the paths that an absolute pattern without braces stands for.
func matching(pattern string) []string {
	matches, _ := filepath.Glob(inGoSyntax(pattern)) // a pattern that makes no sense has no match
	return slices.DeleteFunc(matches, func(match string) bool { return isHiddenFrom(pattern, match) })
}

// fits reports whether such a pattern would stand for a path, if that existed.
func fits(pattern, path string) bool {
	matched, _ := filepath.Match(inGoSyntax(pattern), path)
	return matched && !isHiddenFrom(pattern, path)
}

// isHiddenFrom reports whether a wildcard would have to stand for the dot at the beginning of a name. Go's does that, and C's doesn't.
func isHiddenFrom(pattern, path string) bool {
	patterns := strings.Split(pattern, "/")
	for i, name := range strings.Split(path, "/") {
		if strings.HasPrefix(name, ".") && i < len(patterns) && !strings.HasPrefix(strings.TrimPrefix(patterns[i], `\`), ".") {
			return true
		}
	}
	return false
}

// inGoSyntax rewrites the sets of a pattern. Go knows neither [!a] nor [[:digit:]], and wants more characters escaped.
func inGoSyntax(pattern string) string {
	if !strings.Contains(pattern, "[") {
		return pattern
	}
	return bracket.ReplaceAllStringFunc(pattern, func(set string) string {
		if set == "[" {
			return `\[`
		}
		if set[0] == '\\' {
			return set
		}
		opening, members := "[", set[1:len(set)-1]
		if strings.HasPrefix(members, "!") || strings.HasPrefix(members, "^") {
			opening, members = "[^", members[1:]
		}
		return opening + setMember.ReplaceAllStringFunc(members, memberInGoSyntax) + "]"
	})
}

func memberInGoSyntax(member string) string {
	if ranges, isClass := characterClasses[member]; isClass {
		return ranges
	}
	if member == "-" || member == "]" {
		return `\` + member
	}
	return member
}
