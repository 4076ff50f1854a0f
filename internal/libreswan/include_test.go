package libreswan

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// reads reports whether a tree whose main file is that line takes in a file. DIR stands for the main file's directory.
func reads(t *testing.T, tree func(root string) *Tree, quirks Quirks, line, file string) bool {
	t.Helper()
	dir := t.TempDir()
	root, path := filepath.Join(dir, "root"), filepath.Join(dir, file)
	writeFiles(t, map[string]string{root: strings.ReplaceAll(line, "DIR", dir), path: ""})
	if err := os.Symlink("d/b", filepath.Join(dir, "link")); err != nil {
		t.Fatal(err)
	}
	files := tree(root)
	files.setRules(func(r *rules) { r.expandsBraces = quirks.ExpandsBraces })
	return slices.Contains(files.Files(), path)
}

func writeFiles(t testing.TB, files map[string]string) {
	t.Helper()
	for path, text := range files {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
}

func TestWhatAConfigIncludes(t *testing.T) {
	for _, c := range []struct {
		line, file string
		on4, on5   bool
	}{
		{"include DIR/d/*.conf # and {more}\r\n", "d/a.conf", true, true},
		{"include DIR/d/*.conf\r\n", "d/a.conf", false, false},
		{"include DIR/d/*.conf\n", "d/a.secrets", false, false},
		{"include DIR/d/*.conf\n", "d/.a.conf", false, false},
		{"include DIR/d/.*.conf\n", "d/.a.conf", true, true},
		{"include DIR/*/a.conf\n", ".git/a.conf", false, false},
		{"# include DIR/a\n", "a", false, false},
		{"included DIR/a\n", "a", false, false},
		{"INCLUDE DIR/a\n", "a", false, false},
		{`include "DIR/my conns/*" # "x"`, "my conns/a", true, true},
		{"include {DIR/my conns/a}", "my conns/a", false, true},
		{"include DIR/d/{a,b/{c,d}}.conf", "d/b/d.conf", true, false},
		{"include DIR/d/{a,b}", "d/{a,b}", false, true},
		{"include DIR/d/[0-9]*.conf", "d/1.conf", true, true},
		{"include DIR/d/[0-9]*.conf", "d/old.conf", false, false},
		{"include DIR/d/[!_]*", "d/a", true, true},
		{"include DIR/d/[!_]*", "d/_a", false, false},
		{"include DIR/d/[[:digit:]_-]x", "d/-x", true, true},
		{"include DIR/d/[[:digit:]]x", "d/ax", false, false},
		{"include DIR/d/[]a]x", "d/]x", true, true},
		{"include DIR/d/[x", "d/[x", true, true},
		{"include DIR/link/../b/a", "d/b/a", true, true},
		{"include d/a", "d/a", false, false},
	} {
		for version, want := range map[Version]bool{"4.10": c.on4, "5.2": c.on5} {
			if have := reads(t, ConfigTree, version.Quirks(), c.line, c.file); have != want {
				t.Errorf("on %s, %q takes in %s: %v", version, c.line, c.file, have)
			}
		}
	}
}

func TestWhatSecretsInclude(t *testing.T) {
	for _, line := range []string{"INCLUDE\tDIR/k/a\r\n", `include"DIR/k/a"`, "  include 'DIR/k/a'", "include `DIR/k/*`", "include k/a"} {
		if !reads(t, SecretsTree, Quirks{}, line, "k/a") {
			t.Errorf("%q doesn't take in its file", line)
		}
	}
}

func FuzzAPatternFitsItsOwnName(f *testing.F) {
	for _, seed := range []string{"my keys/a", "{a,b}", "[[:digit:]", strings.Repeat("{a,b}", 64)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		alternatives(name)
		if !fits("/"+name, "/"+name) && !strings.ContainsAny(name, `[\`) {
			t.Errorf("%q doesn't fit itself", name)
		}
	})
}
