package libreswan

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// textOf reads a config whose first file is the root. DIR stands for their directory.
func textOf(t testing.TB, files ...string) *Text {
	t.Helper()
	dir := t.TempDir()
	for i, content := range files {
		name := filepath.Join(dir, string(rune('a'+i))+".conf")
		if err := os.WriteFile(name, []byte(strings.ReplaceAll(content, "DIR", dir)), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return ReadText(&Tree{Root: filepath.Join(dir, "a.conf")})
}

const plainSection = "conn c\n\tleft=192.0.2.1\n\tleftid=@a\n\tleftsubnets={10.0.0.0/24,10.0.1.0/24}\n"

func TestFormIsNoEdit(t *testing.T) {
	want := textOf(t, plainSection).Sections["c"]
	const subnets = "\tleftsubnets={10.0.0.0/24,10.0.1.0/24}\n"
	for name, files := range map[string][]string{
		"comments":   {"# one\nconn c # two\n\t# three\n\tleft=192.0.2.1 #four\n\n\tx-note=five\n#six\n\tleftid=@a\n" + subnets},
		"order":      {"conn other\n\tleft=%any\nconn c\n" + subnets + "\tleftid=@a\n\tleft=192.0.2.1\n"},
		"spacing":    {"conn   \"c\"\n    left = 192.0.2.1  \n LeftID=\"@a\"\n\tleftsubnets={ 10.0.0.0/24  10.0.1.0/24 }"},
		"line ends":  {strings.ReplaceAll(plainSection, "\n", "\r\n")},
		"also":       {"conn c\n\talso=x,y\nconn x\n\tleft=192.0.2.1\n\talso=z\nconn y\n\tleftid=@a\nconn z\n" + subnets + "\talso=c\n"},
		"default":    {"conn c\n\tleft=192.0.2.1\n" + subnets + "conn %default\n\tleftid=@a\n"},
		"overridden": {"conn %default\n\tleftid=@other\n" + plainSection},
		"included":   {"include DIR/*.conf\n", plainSection},
	} {
		if have := textOf(t, files...).Sections["c"]; have != want {
			t.Errorf("%s: have\n%swant\n%s", name, have, want)
		}
	}
}

func TestAnythingElseIsAnEdit(t *testing.T) {
	for name, pair := range map[string][2]string{
		"a # in a value":       {"conn c\n\tleftid=@#01\n", "conn c\n\tleftid=@#02\n"},
		"a # in quotes":        {"conn c\n\tleftid=\"CN=a #1\"\n", "conn c\n\tleftid=\"CN=a #2\"\n"},
		"blanks in quotes":     {"conn c\n\tleftid=\"CN=a b\"\n", "conn c\n\tleftid=\"CN=a  b\"\n"},
		"a second word":        {"conn c\n\tesp=aes a\n", "conn c\n\tesp=aes b\n"},
		"the order of repeats": {"conn c\n\tesp=a\n\tesp=b\n", "conn c\n\tesp=b\n\tesp=a\n"},
		"the order of subnets": {"conn c\n\tleftsubnets=a,b\n", "conn c\n\tleftsubnets=b,a\n"},
		"a default's subnets":  {"conn %default\n\tleftsubnets=a\n" + plainSection, "conn %default\n\tleftsubnets=b\n" + plainSection},
		"a default's also":     {"conn %default\n\talso=x\nconn x\n\tesp=a\nconn c\n", "conn %default\n\talso=x\nconn x\n\tesp=b\nconn c\n"},
		"a missing also":       {"conn c\n", "conn c\n\talso=x\n"},
		"a second section":     {plainSection, plainSection + plainSection},
	} {
		before, after := textOf(t, pair[0]).Of("c"), textOf(t, pair[1]).Of("c")
		if len(before.Differences(after)) == 0 {
			t.Errorf("%s goes unseen in\n%s", name, after)
		}
	}
}

func TestTextHasTheSetupPlacesAndBlankFiles(t *testing.T) {
	text := textOf(t, "config setup\n\tuniqueids=no\ninclude DIR/*.conf\n", "\n"+plainSection, " \n", "# none\n")
	want := []Difference{{"logfile", "", "/x"}, {"uniqueids", "no", ""}}
	if diff := cmp.Diff(want, text.Setup.Differences("logfile=/x\n")); diff != "" {
		t.Error(diff)
	}
	if !strings.HasSuffix(text.Places["c"], "/b.conf:2") || len(text.Blank) != 1 || filepath.Base(text.Blank[0]) != "c.conf" {
		t.Errorf("have %v and %v", text.Places, text.Blank)
	}
	if text.Of("unseen") == textOf(t, "").Of("unseen") {
		t.Error("a section that only Libreswan finds counts as the same in other files")
	}
}

func TestOnlyNewComplaintsCount(t *testing.T) {
	const typo = "ipsec addconn: /etc/ipsec.conf:10: warning: invalid, keyword ignored: pfs=maybe"
	moved := strings.Replace(typo, ":10:", ":14:", 1)
	harmless := "warning: could not open include filename: '/etc/ipsec.d/*.conf'\nWarning: obsolete keyword 'forceencaps' ignored\n"
	missing := "warning: could not open include filename: '/etc/peers.conf'"
	if diff := cmp.Diff([]string{typo, missing}, NewComplaints(typo+"\n", moved+"\n"+harmless+typo+"\n"+missing+"\n")); diff != "" {
		t.Error(diff)
	}
}

func FuzzACommentIsNoEdit(f *testing.F) {
	f.Add(plainSection + "\talso=c\nconn %default\n\tesp=\"a\n")
	f.Fuzz(func(t *testing.T, config string) {
		if strings.Contains(strings.ToLower(config), "include") {
			return // which could name any file of this machine
		}
		if diff := cmp.Diff(textOf(t, config).Sections, textOf(t, strings.ReplaceAll(config, "\n", "\n# comment\n")).Sections); diff != "" {
			t.Error(diff)
		}
	})
}

func TestAMistypedAutoIsNoRemoval(t *testing.T) {
	text := func(auto string) *Text {
		return &Text{Sections: map[string]Settings{"c": Settings("auto=" + auto + "\n")}}
	}
	for auto, refused := range map[string]bool{"often": true, "ignore": false, "": false} {
		if err := text(auto).CheckEdit(text("start"), map[string]Auto{}); (err != nil) != refused {
			t.Errorf("auto=%s gives %v", auto, err)
		}
	}
	if err := text("often").CheckEdit(text("often"), map[string]Auto{}); err != nil {
		t.Errorf("a section that is as pluto found it gives %v", err)
	}
}

func TestHiddenFilesAreNotIncluded(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"root": "include " + dir + "/*.conf\n", "a.conf": plainSection, ".a.conf": plainSection} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if text := ReadText(&Tree{Root: filepath.Join(dir, "root")}); len(text.Repeats) > 0 || len(text.Sections) != 1 {
		t.Errorf("have %v, with the repeats %v", text.Sections, text.Repeats)
	}
}

func TestAnExcerptHasAllThatItsSectionsDrawOn(t *testing.T) {
	const (
		setup, defaults = "config setup\n\tuniqueids=no\n", "conn %default # all\n\talso=d\nconn d\n\tpfs=no\n\n"
		used, user      = "conn x\n\tesp=aes\n", "conn c\n\talso=x\n# why\n\tleft=%any\n"
	)
	files := func(used, other string) *Text {
		return textOf(t, "version 2.0\n"+setup+"include DIR/b*.conf\n"+defaults, used+other+user)
	}
	before, text := files(used, "conn other\n"), files(used, "conn other\n\t# new\n")
	if diff := cmp.Diff(setup+used+user+defaults, text.Excerpt([]string{"c"})); diff != "" || !text.CanBeExcerpted() {
		t.Errorf("it can be excerpted: %v\n%s", text.CanBeExcerpted(), diff)
	}
	if diff := cmp.Diff([]string{"other"}, text.Rewritten(before)); diff != "" {
		t.Error(diff)
	}
	if have := files("conn x\n", "conn other\n").Rewritten(before); len(have) != 2 || slices.Contains(have, "other") {
		t.Errorf("an edit of x has rewritten %v; want x and c", have)
	}
}

func TestOnlyAPlainConfigIsExcerpted(t *testing.T) {
	for name, files := range map[string][]string{
		"a stray line":           {plainSection + "left=%any\n"},
		"a line before any":      {"\tleft=%any\n" + plainSection},
		"a line after include":   {plainSection + "include DIR/b.conf\n\tpfs=no\n", "# none\n"},
		"a missing include":      {"include DIR/b.conf\n"},
		"a relative include":     {"include b.conf\n", plainSection},
		"a class in a pattern":   {"include DIR/[!a].conf\n", plainSection},
		"a file included twice":  {"include DIR/b.conf\ninclude DIR/b.conf\n", plainSection},
		"no end of the line":     {"conn c\n\tpfs=no"},
		"a carriage return":      {"conn c\r\n"},
		"two sections of a name": {plainSection + plainSection},
		"two words in a name":    {"conn c d\n"},
	} {
		if textOf(t, files...).CanBeExcerpted() {
			t.Errorf("a config with %s passes for plain", name)
		}
	}
}
