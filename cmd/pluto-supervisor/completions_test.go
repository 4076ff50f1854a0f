package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
)

// A name is offered as one word, and never expanded: it may be any text of a user's.
const (
	bashCompletion = `_pluto_supervisor() {
	local words='VERBS' current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} takes_name= name
	[[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD-2]}
	[[ $current == = ]] && current=
	if ((COMP_CWORD > 1)); then
		case "${COMP_WORDS[1]} $previous" in
CASES		esac
	fi
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
	if [[ $takes_name && $current != -* ]]; then
		COMPREPLY=()
		while IFS= read -r name; do
			[[ $name == "$current"* ]] && COMPREPLY+=("$(printf %q "$name")")
		done < <(pluto-supervisor status --names 2>/dev/null)
	fi
}
complete -o default -F _pluto_supervisor pluto-supervisor
`
	zshCompletion = `#compdef pluto-supervisor
if ((CURRENT == 2)); then
	compadd -- VERBS
else
	case "$words[2] $words[CURRENT-1]" in
CASES	esac
fi
`
	listNames = "pluto-supervisor status --names 2>/dev/null"
)

func choices(enum string) []string {
	return strings.FieldsFunc(enum, func(r rune) bool { return r == ',' })
}

func takesName(verb *kong.Node) bool {
	return slices.ContainsFunc(verb.Positional, func(arg *kong.Positional) bool { return arg.Name == "name" })
}

func TestCompletions(t *testing.T) {
	var names []string
	var bash, zsh, fish string
	for _, verb := range verbs(t) {
		names = append(names, verb.Name)
		inVerb := fmt.Sprintf("complete -c %s -n '__fish_seen_subcommand_from %s'", name, verb.Name)
		fish += fmt.Sprintf("complete -c %s -f -n __fish_use_subcommand -a %s -d %q\n", name, verb.Name, verb.Help)
		words := []string{"--help"}
		for _, arg := range verb.Positional {
			words = append(words, choices(arg.Enum)...)
		}
		for _, f := range verb.Flags {
			words = append(words, spellings(f)...)
			values := strings.Join(choices(f.Enum), " ")
			switch {
			case values != "":
				zsh += fmt.Sprintf("\t'%s --%s') compadd -- %s ;;\n", verb.Name, f.Name, values)
				fish += fmt.Sprintf("%s -l %s -x -a '%s'\n", inVerb, f.Name, values)
			case !f.IsBool():
				zsh += fmt.Sprintf("\t'%s --%s') _files ;;\n", verb.Name, f.Name)
			default:
				continue
			}
			bash += fmt.Sprintf("\t\t'%s --%s') words='%s' ;;\n", verb.Name, f.Name, values)
		}
		all := strings.Join(words, " ")
		fish += fmt.Sprintf("%s -a '%s'\n", inVerb, all)
		if takesName(verb) {
			bash += fmt.Sprintf("\t\t'%s '*) words='%s' takes_name=yes ;;\n", verb.Name, all)
			zsh += fmt.Sprintf("\t'%s '*) compadd -- %s ${(f)\"$(%s)\"} ;;\n", verb.Name, all, listNames)
			fish += fmt.Sprintf("%s -f -a '(%s)'\n", inVerb, listNames)
		} else {
			bash += fmt.Sprintf("\t\t'%s '*) words='%s' ;;\n", verb.Name, all)
			zsh += fmt.Sprintf("\t'%s '*) compadd -- %s ;;\n", verb.Name, all)
		}
	}
	fill := func(frame, cases string) string {
		return strings.NewReplacer("VERBS", strings.Join(names, " "), "CASES", cases).Replace(frame)
	}
	keepInStep(t, "../../packaging/completions/fish", fish)
	keepInStep(t, "../../packaging/completions/zsh", fill(zshCompletion, zsh))
	keepInStep(t, "../../packaging/completions/bash", fill(bashCompletion, bash))
}

func TestBashOffersNamesAndValues(t *testing.T) {
	bin := t.TempDir()
	if err := os.WriteFile(filepath.Join(bin, name), []byte("#!/bin/sh\necho lyon; echo 'l$(false)'; echo paris\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	for typed, want := range map[string]string{
		"sus": "suspend", "renew l": `lyon l\$\(false\)`, "status --j": "--json", "run --on-stop t": "teardown", "run --log-format = j": "json", "renew --wait p": "",
	} {
		const script = `. ../../packaging/completions/bash; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _pluto_supervisor; echo "${COMPREPLY[*]}"`
		cmd := exec.Command("bash", append([]string{"-c", script, "bash", name}, strings.Fields(typed)...)...)
		cmd.Env = []string{"PATH=" + bin + ":" + os.Getenv("PATH")}
		if out, err := cmd.Output(); err != nil || strings.TrimSpace(string(out)) != want {
			t.Errorf("%q offers %q, %v; want %q", typed, out, err, want)
		}
	}
}

func TestTheVersionIsTheChartsRelease(t *testing.T) {
	release, _, _ := strings.Cut(version, "+")
	if chart := read(t, "../../packaging/helm/pluto-supervisor/Chart.yaml"); !strings.Contains(chart, "appVersion: "+release+"\n") {
		t.Errorf("the chart is not for %s", release)
	}
}
