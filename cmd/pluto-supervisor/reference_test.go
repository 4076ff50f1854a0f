package main

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

var update = flag.Bool("update", false, "rewrite the generated files")

const referencePath = "../../docs/reference.md"

func verbs(t *testing.T) []*kong.Node {
	t.Helper()
	parser, err := newParser(&cli{})
	if err != nil {
		t.Fatal(err)
	}
	return parser.Model.Children
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil && !*update {
		t.Fatal(err)
	}
	return string(text)
}

func keepInStep(t *testing.T, path, want string) {
	t.Helper()
	if *update {
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if diff := cmp.Diff(read(t, path), want); diff != "" {
		t.Errorf("%s is out of step; run: go test ./cmd/pluto-supervisor -update\n%s", path, diff)
	}
}

func usage(verb *kong.Node) string {
	line := name + " " + verb.Name
	for _, arg := range verb.Positional {
		if arg.Enum != "" {
			line += " " + strings.ReplaceAll(arg.Enum, ",", "|")
		}
	}
	if len(verb.Flags) > 0 {
		line += " [FLAGS]"
	}
	for _, arg := range verb.Positional {
		if arg.Name == "file" {
			line += " [FILE]"
		}
		if arg.IsSlice() {
			line += " [-- PLUTO-ARGS...]"
		} else if arg.Enum == "" && arg.Required {
			line += " " + strings.ToUpper(arg.Name)
		} else if arg.Enum == "" {
			line += " [" + strings.ToUpper(arg.Name) + "]"
		}
	}
	return line
}

// examplesOf gives the commands in a verb's help.
func examplesOf(verb *kong.Node) (commands []string) {
	for line := range strings.Lines(verb.Detail) {
		if strings.HasPrefix(line, " ") {
			commands = append(commands, strings.TrimSpace(line))
		}
	}
	return commands
}

func TestEachVerbHasExamplesThatParse(t *testing.T) {
	for _, verb := range verbs(t) {
		if len(examplesOf(verb)) == 0 {
			t.Errorf("%s has no example", verb.Name)
		}
		for _, example := range examplesOf(verb) {
			command, _, _ := strings.Cut(example, " >")
			parser, err := newParser(&cli{})
			if err == nil {
				_, err = parser.Parse(strings.Fields(command)[1:])
			}
			if err != nil || !strings.HasPrefix(example, name+" "+verb.Name) {
				t.Errorf("%s: %q gives %v", verb.Name, example, err)
			}
		}
	}
}

// spellings are the ways to write a flag.
func spellings(f *kong.Flag) []string {
	if f.Tag.Negatable != "" {
		return []string{"--" + f.Name, "--no-" + f.Name}
	}
	return []string{"--" + f.Name}
}

func TestReferenceHasTheFlagsAndMetrics(t *testing.T) {
	var flags, metrics strings.Builder
	for _, verb := range verbs(t) {
		fmt.Fprintf(&flags, "### `%s`\n\n%s\n\n```sh\n%s\n```\n\n", usage(verb), verb.Help, strings.Join(examplesOf(verb), "\n"))
		if len(verb.Flags) == 0 {
			continue
		}
		flags.WriteString("| flag | default | meaning |\n|---|---|---|\n")
		for _, f := range verb.Flags {
			fmt.Fprintf(&flags, "| `%s` | %s | %s |\n", strings.Join(spellings(f), "`, `"), f.Default, f.Help)
			if want := "PLUTO_SUPERVISOR_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_")); len(f.Envs) != 1 || f.Envs[0] != want {
				t.Errorf("--%s has the variables %v", f.Name, f.Envs)
			}
		}
		flags.WriteString("\n")
	}

	board := health.NewBoard("")
	board.Update(func(f *health.Facts) {
		f.Connections, f.Pools, f.Certificates = []status.Connection{{}}, []status.Pool{{}}, []status.Certificate{{}}
	})
	board.Metrics.Requested(whack.Add, 0, false)
	board.Metrics.XFRMErrors = func() map[string]uint64 { return map[string]uint64{"": 0} }
	families, err := board.Metrics.Registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	metrics.WriteString("| metric | type | labels | meaning |\n|---|---|---|---|\n")
	for _, family := range families {
		var labels []string
		for _, label := range family.GetMetric()[0].GetLabel() {
			labels = append(labels, label.GetName())
		}
		if strings.HasPrefix(family.GetName(), "pluto_") {
			fmt.Fprintf(&metrics, "| `%s` | %s | %s | %s |\n", family.GetName(), strings.ToLower(family.GetType().String()), strings.Join(labels, ", "), family.GetHelp())
		}
	}

	text := read(t, referencePath)
	for part, content := range map[string]string{"flags": flags.String(), "metrics": metrics.String() + "\n"} {
		begin := "<!-- generated: " + part + " -->\n\n"
		between := regexp.MustCompile(`(?s)` + begin + `.*?<!-- end -->`)
		if !between.MatchString(text) {
			t.Fatalf("the reference has no place for the %s", part)
		}
		text = between.ReplaceAllLiteralString(text, begin+content+"<!-- end -->")
	}
	keepInStep(t, referencePath, text)
}

func TestReferenceHasEveryStatusFieldAndProblem(t *testing.T) {
	text := read(t, referencePath)
	var walk func(reflect.Type)
	walk = func(typ reflect.Type) {
		if typ.Kind() == reflect.Slice || typ.Kind() == reflect.Pointer {
			typ = typ.Elem()
		}
		if typ.Kind() != reflect.Struct || !strings.HasSuffix(typ.PkgPath(), "internal/status") {
			return
		}
		for field := range typ.Fields() {
			if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); !strings.Contains(text, "`"+key+"`") {
				t.Errorf("the reference lacks the field %s", key)
			}
			walk(field.Type)
		}
	}
	walk(reflect.TypeFor[status.Status]())
	for _, code := range status.ProblemCodes {
		if !strings.Contains(read(t, "../../docs/troubleshooting.md"), "| `"+string(code)+"` |") {
			t.Errorf("troubleshooting lacks the problem %s", code)
		}
	}
}

func TestManPage(t *testing.T) {
	roff := strings.NewReplacer("-", `\-`, `\`, `\e`).Replace
	page := ".TH PLUTO-SUPERVISOR 8\n.SH NAME\npluto\\-supervisor \\- supervise Libreswan's IKE daemon\n.SH DESCRIPTION\n" + summary +
		"\nEach flag has a variable: PLUTO_SUPERVISOR_ and its name in capitals, with _ for \\-.\n" +
		"Called by the name\n.BR pluto ,\nit takes pluto's arguments and its own flags from those variables.\n.SH VERBS\n"
	for _, verb := range verbs(t) {
		page += ".SS " + roff(usage(verb)) + "\n" + roff(verb.Help) + "\n"
		page += ".PP\n.EX\n" + roff(strings.Join(examplesOf(verb), "\n")) + "\n.EE\n"
		for _, f := range verb.Flags {
			page += ".TP\n.B " + roff(strings.Join(spellings(f), ", ")) + "\n" + roff(f.Help) + "\n"
			if f.Default != "" && !strings.Contains(f.Help, "default") {
				page += "Default: " + roff(f.Default) + ".\n"
			}
		}
	}
	page += ".SH SIGNALS\nSIGTERM and SIGINT stop as \\-\\-on\\-stop says. SIGUSR1 stops and keeps the tunnels. SIGHUP is ignored.\n" +
		".SH EXIT STATUS\n0 on success, 1 on failure, 2 for a usage error.\n.SH FILES\n"
	for _, file := range [][2]string{
		{"/run/pluto/pluto.ctl", "The socket for whack and addconn, in front of pluto's own."},
		{"/run/pluto/supervisor.sock", "The socket for the verbs."},
		{"/run/pluto/state", "What has been asked for since the boot, the applied config, and the evidence of crashes."},
		{"/var/lib/pluto-supervisor", "The packages' --state-dir: the guards, the applied config, suspensions and the history."},
		{"/etc/default/pluto-supervisor", "Variables for the packages' units."},
		{"/usr/share/pluto-supervisor", "Alerts for Prometheus, and a dashboard for Grafana."},
		{"/usr/share/doc/pluto-supervisor", "The manual, which begins with README.md."},
	} {
		page += ".TP\n.I " + roff(file[0]) + "\n" + roff(file[1]) + "\n"
	}
	page += ".SH SEE ALSO\n.BR ipsec (8),\n.BR pluto (8)\n"
	keepInStep(t, "../../packaging/pluto-supervisor.8", page)
}
