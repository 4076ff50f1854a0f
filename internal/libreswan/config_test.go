package libreswan

import (
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func configAt(t testing.TB, tree *Tree) *Config {
	t.Helper()
	config, err := tree.Config(Quirks{}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return config
}

func TestACopySaysWhatTheFilesSaidAndLeadsToNoneOfThem(t *testing.T) {
	dir, into := t.TempDir(), filepath.Join(t.TempDir(), "a [run] directory")
	writeFiles(t, map[string]string{
		dir + "/root":     "conn a\ninclude " + dir + "/d/*.conf # all\ninclude \"" + dir + "/none\"\n",
		dir + "/d/b.conf": "conn b\n\tleftid=@caf\xe9\ninclude " + dir + "/d/../deep\n",
		dir + "/deep":     "\nconn c",
	})
	config := configAt(t, ConfigTree(dir+"/root"))
	writeFiles(t, map[string]string{dir + "/none": "conn late\n", dir + "/d/late.conf": "conn late\n", dir + "/deep": ""})

	copied, err := config.CopyTo(into)
	if err != nil {
		t.Fatal(err)
	}
	text := configAt(t, ConfigTree(copied.Root)).Text()
	if diff := cmp.Diff(config.Text().Sections, text.Sections); diff != "" || len(text.Sections) != 3 {
		t.Errorf("have %v:\n%s", text.Sections, diff)
	}
	if place := copied.Restate(text.Places["c"]); place != dir+"/deep:2" {
		t.Errorf("have %s", place)
	}
}

func TestACopyHasTheDirectoriesThatIncludesFoundEmpty(t *testing.T) {
	dir, into := t.TempDir(), t.TempDir()
	writeFiles(t, map[string]string{dir + "/root": "include " + dir + "/empty/*.conf\ninclude " + dir + "/missing/*.conf\n", dir + "/empty/README": ""})
	if _, err := configAt(t, ConfigTree(dir+"/root")).CopyTo(into); err != nil {
		t.Fatal(err)
	}
	have, _ := filepath.Glob(into + dir + "/*")
	if diff := cmp.Diff([]string{into + dir + "/empty", into + dir + "/root"}, have); diff != "" {
		t.Error(diff)
	}
}

func TestARelativeIncludeStartsFromPlutosDumpDirectory(t *testing.T) {
	dir := t.TempDir()
	writeFiles(t, map[string]string{dir + "/root": "config setup\n\tdumpdir=" + dir + "/dumps\ninclude a\n", dir + "/a": "conn beside\n", dir + "/dumps/a": "conn there\n"})
	if places := configAt(t, ConfigTree(dir+"/root")).Text().Places; len(places) != 1 || places["there"] == "" {
		t.Errorf("have %v", places)
	}
}

func TestAFileCanStandInForAnother(t *testing.T) {
	dir := t.TempDir()
	writeFiles(t, map[string]string{dir + "/root": "include " + dir + "/*.conf\n", dir + "/a.conf": "conn a\n", dir + "/draft": "conn draft\n"})
	for as, want := range map[string][]string{"root": {"draft"}, "a.conf": {"draft"}, "b.conf": {"a", "draft"}, "b.bak": {"a"}} {
		text := configAt(t, ConfigTree(dir+"/root").Replacing(dir+"/"+as, dir+"/draft")).Text()
		if have := slices.Sorted(maps.Keys(text.Sections)); !slices.Equal(have, want) {
			t.Errorf("as %s: have %v, want %v", as, have, want)
		}
	}
}

func TestASectionThatIsTakenBackHasItsOldDefaults(t *testing.T) {
	version := func(text string) *Config { return &Config{Root: "/c", Files: map[string]File{"/c": {Text: text}}} }
	first := version("conn a\nconn b\nconn removed\n\tesp=1\n")
	second := version("conn %default\n\tesp=2\nconn a\nconn b\nconn added\n").TakingBack([]string{"a", "added", "removed"}, first)
	third := version("conn %default\n\tesp=3\nconn a\nconn b\nconn c\n").TakingBack([]string{"a", "b"}, second)
	if diff := cmp.Diff(map[string]Settings{"a": "", "b": "esp=2\n", "removed": "esp=1\n"}, second.Text().Sections); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff(map[string]Settings{"a": "", "b": "esp=2\n", "c": "esp=3\n"}, third.Text().Sections); diff != "" {
		t.Error(diff)
	}
	if sources := third.Sources([]string{"a", "c"}); len(sources) != 2 || sources[0].Config.Digest() != first.Digest() || second.Digest() == second.FilesAlone().Digest() {
		t.Errorf("have %+v", sources)
	}
}
