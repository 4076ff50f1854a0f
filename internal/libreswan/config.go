package libreswan

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A Config is the text of all of a config's files at one moment. It never changes, and its exported fields are what is stored of it.
type Config struct {
	// Root is the path of the main file.
	Root  string
	Files map[string]File
	// Includes has what each include line stands for, by its pattern as it is written.
	Includes map[string]Include
	// ExpandsBraces is the quirk of that name, as it was when the files were read.
	ExpandsBraces bool
	// Earlier has the sections whose edit has been taken back. They are as in other files than these.
	Earlier []Earlier

	once   sync.Once
	text   *Text
	digest string
}

// A File is one of a config's. It has no text if it is a directory, or if there is an Error.
type File struct {
	Text  string
	IsDir bool
	Error string
}

// An Include is an absolute pattern, and the files that it has matched.
type Include struct {
	Pattern string
	Paths   []string
	// Dir is where the pattern's wildcards begin, if it has any and that directory exists. Libreswan logs an error for one that is missing.
	Dir string
}

// An Earlier is some sections, and the config that has their definitions or lacks them. That has no Earlier of its own.
type Earlier struct {
	Sections []string
	Config   *Config
}

// Text is what the files say, as far as that tells one version of a section from another.
func (c *Config) Text() *Text {
	c.once.Do(c.derive)
	return c.text
}

// Digest is the same for two configs only if they have the same files, each with the same text.
func (c *Config) Digest() string {
	c.once.Do(c.derive)
	return c.digest
}

func (c *Config) derive() {
	hash := sha256.New()
	fmt.Fprintf(hash, "%q\n", c.Root)
	for _, path := range slices.Sorted(maps.Keys(c.Files)) {
		file := c.Files[path]
		fmt.Fprintf(hash, "%q %t %q %d\n%s", path, file.IsDir, file.Error, len(file.Text), file.Text)
	}
	for _, earlier := range c.Earlier {
		fmt.Fprintf(hash, "%q %s\n", earlier.Sections, earlier.Config.Digest())
	}
	c.digest = fmt.Sprintf("%x", hash.Sum(nil))
	c.text = readText(c)
}

// FilesAlone has nothing taken back.
func (c *Config) FilesAlone() *Config {
	if len(c.Earlier) == 0 {
		return c
	}
	return c.with(nil)
}

func (c *Config) with(earlier []Earlier) *Config {
	return &Config{Root: c.Root, Files: c.Files, Includes: c.Includes, ExpandsBraces: c.ExpandsBraces, Earlier: earlier}
}

// TakenBack lists the sections that are not as the files have them.
func (c *Config) TakenBack() (sections []string) {
	for _, earlier := range c.Earlier {
		sections = append(sections, earlier.Sections...)
	}
	return sections
}

// Sources sorts sections by the files that define them. Each of the results has at least one, and its Config has no Earlier.
func (c *Config) Sources(sections []string) (sources []Earlier) {
	left := map[string]bool{}
	for _, section := range sections {
		left[section] = true
	}
	for _, earlier := range c.Earlier {
		its := slices.DeleteFunc(slices.Clone(earlier.Sections), func(section string) bool { return !left[section] })
		for _, section := range its {
			delete(left, section)
		}
		sources = append(sources, Earlier{its, earlier.Config})
	}
	sources = append(sources, Earlier{slices.Sorted(maps.Keys(left)), c.FilesAlone()})
	return slices.DeleteFunc(sources, func(source Earlier) bool { return len(source.Sections) == 0 })
}

// TakingBack returns a config in which those sections are as they were before. They must not have been taken back already.
func (c *Config) TakingBack(sections []string, before *Config) *Config {
	return c.with(slices.Concat(c.Earlier, before.Sources(sections)))
}

// Adding returns the files that define a section, with one more setting in that. It fails if the section has a value for the key.
func (c *Config) Adding(section, key, value string) (*Config, error) {
	source := c.Sources([]string{section})[0].Config
	text := source.Text()
	if own, isSet := text.Sections[section].values()[key]; isSet {
		return nil, fmt.Errorf("its section has %s=%s", key, own)
	}
	place := text.Places[section]
	path := place[:max(0, strings.LastIndex(place, ":"))]
	lines := strings.SplitAfter(source.Files[path].Text, "\n")
	header, err := strconv.Atoi(strings.TrimPrefix(place, path+":"))
	if err != nil || header > len(lines) {
		return nil, fmt.Errorf("the config has no section %q", section)
	}
	edited := source.with(nil)
	edited.Files = maps.Clone(source.Files)
	edited.Files[path] = File{Text: strings.Join(slices.Insert(lines, header, "\t"+key+"="+value+"\n"), "")}
	return edited, nil
}

// A Copy is a Config's files in a directory, where Libreswan can read them. Each has its own path there, and each include line
// has the directory put before its pattern. So Libreswan follows the lines by its own rules, and its messages have the true line numbers.
type Copy struct {
	// Root is the path of the main file's copy.
	Root string
	dir  string
}

// InPlace stands for the files on the disk themselves.
func InPlace(root string) Copy { return Copy{Root: root} }

// oddCharacter is one that some version can't read in a pattern, or would take for a wildcard.
var oddCharacter = regexp.MustCompile(`[^\w/.+@-]`)

// anyBytes is a pattern for a character, which to Libreswan is as many as it has bytes.
func anyBytes(character string) string { return strings.Repeat("?", len(character)) }

// CopyTo makes the directory, which must not have an earlier copy in it. It leaves out what is Earlier.
func (c *Config) CopyTo(dir string) (Copy, error) {
	prefix := oddCharacter.ReplaceAllStringFunc(dir, anyBytes)
	files := maps.Clone(c.Files)
	for _, include := range c.Includes {
		if include.Dir != "" {
			files[include.Dir] = File{IsDir: true}
		}
	}
	for path, file := range files {
		if err := c.copyFile(file, filepath.Join(dir, filepath.Join("/", path)), prefix); err != nil {
			return Copy{}, fmt.Errorf("copying the config for Libreswan: %w: make %s writable, with room to spare", err, filepath.Dir(dir))
		}
	}
	return Copy{Root: filepath.Join(dir, c.Root), dir: dir}, nil
}

func (c *Config) copyFile(file File, to, prefix string) error {
	if file.IsDir {
		return os.MkdirAll(to, 0o700)
	}
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	if file.Error != "" { // a pattern matches such a link, and it can't be opened
		return os.Symlink(filepath.Base(to)+" is missing", to)
	}
	var text strings.Builder
	for line := range strings.Lines(file.Text) {
		if begin, end, found := configPatternIn(line, c.ExpandsBraces); found {
			line = line[:begin] + prefix + c.Includes[line[begin:end]].Pattern + line[end:]
		}
		text.WriteString(line)
	}
	return os.WriteFile(to, []byte(text.String()), 0o600)
}

// Restate makes a message about the copy one about the files.
func (c Copy) Restate(message string) string {
	return strings.NewReplacer(c.dir, "", oddCharacter.ReplaceAllStringFunc(c.dir, anyBytes), "").Replace(message)
}

// RestateError is Restate for an error, which may be nil.
func (c Copy) RestateError(err error) error {
	if err == nil {
		return nil
	}
	return restatedError{c.Restate(err.Error()), err}
}

type restatedError struct {
	message string
	cause   error
}

func (e restatedError) Error() string { return e.message }
func (e restatedError) Unwrap() error { return e.cause }
