package libreswan

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func covers(line, file string) bool {
	return slices.ContainsFunc(included("/etc/ipsec.conf", line), func(pattern string) bool {
		matched, _ := filepath.Match(pattern, file)
		return matched
	})
}

func TestIncludedCoversWhatLibreswanReads(t *testing.T) {
	for _, c := range []struct {
		line, file string
		want       bool
	}{
		{"include /d/*.conf # and {more}\r\n", "/d/a.conf", true},
		{"include /d/*.conf\n", "/d/a.secrets", false},
		{"# include /d/a\n", "/d/a", false},
		{"included /d/a\n", "/d/a", false},
		{"INCLUDE\t/d/a", "/d/a", true},
		{`include "/my keys/*" # "x"`, "/my keys/a", true},
		{`include"/my keys/a"`, "/my keys/a", true},
		{"include '/my keys/a'", "/my keys/a", true},
		{"include `/my keys/a`", "/my keys/a", true},
		{"include {/my conns/a}", "/my conns/a", true},
		{"include /d/{a,b/{c,d}}.conf", "/d/b/d.conf", true},
		{"include /d/{a,b}.conf", "/d/c.conf", false},
		{"include /d/{a,b}", "/d/{a,b}", true},
		{"include /d/[!_]*", "/d/a", true},
		{"include /d/[[:digit:]]-x", "/d/1-x", true},
		{"include d/a", "/etc/d/a", true},
		{"include d/a", "d/a", true},
	} {
		if have := covers(c.line, c.file); have != c.want {
			t.Errorf("%q covers %s: %v, by %q", c.line, c.file, have, included("/etc/ipsec.conf", c.line))
		}
	}
}

func FuzzIncluded(f *testing.F) {
	for _, seed := range []string{"my keys/a", "{a,b}", "[[:digit:]", strings.Repeat("{a,b}", 64)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		file := "/" + name
		if line := `include "` + file + `"`; !covers(line, file) && !strings.ContainsAny(name, `"[\`) {
			t.Errorf("%q doesn't cover its own file", line)
		}
	})
}
