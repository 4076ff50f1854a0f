package libreswan

import (
	"os"
	"path/filepath"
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
	return configAt(t, ConfigTree(filepath.Join(dir, "a.conf"))).Text()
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
		"included":   {"include DIR/[b-z].conf\n", plainSection},
		"twice":      {"include DIR/[b-z].conf\ninclude DIR/b.conf\n", plainSection},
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
		"a second section":     {plainSection, plainSection + plainSection + "\tesp=a\n"},
	} {
		before, after := textOf(t, pair[0]).Of("c"), textOf(t, pair[1]).Of("c")
		if len(before.Differences(after)) == 0 {
			t.Errorf("%s goes unseen in\n%s", name, after)
		}
	}
}

func TestTextHasTheSetupPlacesAndBlankFiles(t *testing.T) {
	text := textOf(t, "config setup\n\tuniqueids=no\ninclude DIR/[b-z].conf\n", "\n"+plainSection, " \n", "# none\n")
	want := []Difference{{"logfile", "", "/x"}, {"uniqueids", "no", ""}}
	if diff := cmp.Diff(want, text.Setup.Differences("logfile=/x\n")); diff != "" {
		t.Error(diff)
	}
	if !strings.HasSuffix(text.Places["c"], "/b.conf:2") || len(text.Blank) != 1 || filepath.Base(text.Blank[0]) != "c.conf" {
		t.Errorf("have %v and %v", text.Places, text.Blank)
	}
	if text.SetupLines != "config setup\n\tuniqueids=no\n" {
		t.Errorf("have the setup %q", text.SetupLines)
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
		if mistakes := text(auto).Mistakes(map[string]Auto{}); (len(mistakes) > 0) != refused {
			t.Errorf("auto=%s gives %v", auto, mistakes)
		}
	}
}
