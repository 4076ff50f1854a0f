package libreswan

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pluto-supervisor/internal/bounded"
)

func TestTheLimitsAreForAWholeTree(t *testing.T) {
	for want, text := range map[string]string{
		"64 MiB":        strings.Repeat("#", int(bounded.Included.Bytes/2)),
		"2000000 lines": strings.Repeat("\n", bounded.MostLines/2),
	} {
		dir := t.TempDir()
		tree := ConfigTree(filepath.Join(dir, "root"))
		err := errors.Join(os.WriteFile(tree.Root, []byte("conn c\ninclude "+dir+"/*.conf\n"), 0o600), os.WriteFile(dir+"/a.conf", []byte(text), 0o600))
		if err := errors.Join(err, tree.Check(), os.Link(dir+"/a.conf", dir+"/b.conf")); err != nil {
			t.Fatal(err)
		}
		if have := fmt.Sprint(tree.Check()); !strings.HasPrefix(have, dir+"/b.conf") || !strings.Contains(have, want) {
			t.Errorf("have %q; want the limit of %s", have, want)
		}
		if config, err := tree.Config(Quirks{}, nil); config != nil || err == nil {
			t.Errorf("past the limit of %s the config is read", want)
		}
		if err := errors.Join(os.Remove(dir+"/b.conf"), tree.Check()); err != nil {
			t.Errorf("once it is mended: %v", err)
		}
	}
}

func TestTheNumberOfFilesHasALimit(t *testing.T) {
	s := newScan("", rules{})
	for i := range bounded.MostFiles - 1 {
		s.contents[fmt.Sprint(i)] = Blank
	}
	dir := t.TempDir()
	if err := errors.Join(os.WriteFile(dir+"/a", nil, 0o600), os.WriteFile(dir+"/b", nil, 0o600), s.follow("", "include "+dir+"/a"), s.follow("", "include "+dir+"/a*")); err != nil {
		t.Fatal(err)
	}
	if have := fmt.Sprint(s.follow("", "include "+dir+"/*")); !strings.HasPrefix(have, dir+"/* ") || !strings.Contains(have, "100000 files") {
		t.Errorf("have %q", have)
	}
}

func TestWhatAFileHasInIt(t *testing.T) {
	for text, want := range map[string]struct {
		content Content
		garbled int
	}{
		"":                      {Blank, 0},
		" \r\n\t\n":             {Blank, 0},
		"\ufeff":                {Blank, 0},
		"\ufeff@a : PSK \"a\"":  {Filled, 1},
		"\x00\x00\x00":          {Blank, 0},
		"\n  # none\r\n":        {OnlyComments, 0},
		"# keys\n: PSK \"a\"":   {Filled, 0},
		": PSK \"a\rb\"\n\x00":  {Filled, 0},
		"# keys\r: PSK \"a\"\r": {OnlyComments, 1},
		"\n\x00: PSK \"a\"\n":   {Filled, 2},
	} {
		if content, garbled := contentOf([]byte(text)), garbledLine([]byte(text)); content != want.content || garbled != want.garbled {
			t.Errorf("%q gives %v and %v; want %v", text, content, garbled, want)
		}
	}
}
