// Command pluto-supervisor owns Libreswan's IKE daemon, so that its crash, hang, restart or upgrade costs the traffic no more than a rekey.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/alecthomas/kong"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/xfrm"
)

// The Makefile sets these. It takes the release from the chart, and adds the commit's time.
var version, builtFrom = "0.2.0+unreleased", ""

// commit also knows that of a plain "go build" in a checkout.
func commit() string {
	if info, ok := debug.ReadBuildInfo(); ok && builtFrom == "" {
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				return setting.Value[:min(12, len(setting.Value))]
			}
		}
	}
	return cmp.Or(builtFrom, "unknown")
}

const (
	name    = "pluto-supervisor"
	summary = "Supervises Libreswan's pluto, so that its crash, hang, restart or upgrade costs the traffic no more than a rekey."

	exitFailure = 1
	exitUsage   = 2
)

func init() {
	// The veto's filter goes on a thread that is thrown away afterwards, which the main thread can't be.
	runtime.LockOSThread()
}

// A usageError is a command line that makes no sense.
type usageError struct{ error }

const variablePrefix = "PLUTO_SUPERVISOR"

func newParser(c *cli) (*kong.Kong, error) {
	// An empty variable is one that isn't set, as a template or an environment file leaves it. Kong would take it for a value.
	for _, entry := range os.Environ() {
		if variable, value, _ := strings.Cut(entry, "="); value == "" && strings.HasPrefix(variable, variablePrefix+"_") {
			os.Unsetenv(variable)
		}
	}
	return kong.New(c, kong.Name(name), kong.Description(summary), kong.DefaultEnvars(variablePrefix),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}))
}

func main() {
	if filepath.Base(os.Args[0]) == pluto.IdleShell {
		return
	}
	if err := xfrm.DisarmDebug(); err != nil {
		os.Exit(fail(err))
	}
	if filepath.Base(os.Args[0]) == "pluto" {
		os.Exit(asPluto(os.Args[1:]))
	}
	if err := execute(os.Args[1:]); err != nil {
		os.Exit(fail(err))
	}
}

func execute(args []string) error {
	parser, err := newParser(&cli{})
	if err != nil {
		return err
	}
	if len(args) == 1 && args[0] == "--version" {
		args = []string{"version"}
	}
	if len(args) > 0 && args[0] == "help" {
		args = append(args[1:], "--help")
	}
	command, err := parser.Parse(args)
	if err != nil {
		if strings.HasPrefix(err.Error(), "unknown flag") && args[0] == "run" {
			err = fmt.Errorf("%w (pluto's own options go after --)", err)
		}
		return usageError{err}
	}
	return command.Run()
}

// fail prints an error, and returns the exit code for it.
func fail(err error) int {
	fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
	if _, ok := errors.AsType[usageError](err); ok {
		fmt.Fprintf(os.Stderr, "Run \"%s --help\" for the verbs, and \"%[1]s VERB --help\" for a verb's flags.\n", name)
		return exitUsage
	}
	return exitFailure
}
