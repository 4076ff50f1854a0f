package main

import (
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"
)

func TestUsageErrorsNameTheCauseAndTheRemedy(t *testing.T) {
	for command, want := range map[string]string{
		"":                               `expected one of "run"`,
		"stats":                          `did you mean "status"`,
		"probe alive":                    `must be one of "live","ready","converged"`,
		"run --keep-for 8":               "write it with a unit",
		"run --probe-interval 0s":        "no duration above zero",
		"run --on-stop flush":            `must be one of "keep","teardown"`,
		"run --listen 9642":              "write HOST:PORT",
		"history --since yesterday":      "write a duration",
		"guard":                          "give the directory",
		"run --nofork":                   "go after --",
		"run -- pluto --nofork":          "without its name",
		"run -- --version":               "run pluto itself",
		"run --rundir /a -- --rundir=/b": "give only one",
	} {
		err := execute(strings.Fields(command))
		if _, ok := errors.AsType[usageError](err); !ok || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v; want a usage error with %q", command, err, want)
		}
	}
}

func TestVerbsWithoutASupervisor(t *testing.T) {
	for _, command := range []string{"status", "restart", "open c", "suspend c", "resume c", "renew c", "history", "probe ready --wait 20ms"} {
		if err := execute(append(strings.Fields(command), "--rundir", t.TempDir())); err == nil || !strings.Contains(err.Error(), "no supervisor answers") {
			t.Errorf("%q gives %v", command, err)
		}
	}
}

func TestAnEmptyVariableIsUnset(t *testing.T) {
	parse := func(args []string) (c cli) {
		parser, err := newParser(&c)
		if err == nil {
			_, err = parser.Parse(args)
		}
		if err != nil {
			t.Fatalf("%v: %v", args, err)
		}
		return c
	}
	for _, verb := range verbs(t) {
		args := []string{verb.Name}
		if len(verb.Positional) > 0 && verb.Positional[0].Required {
			args = append(args, "live")
		}
		want := parse(args)
		for _, f := range verb.Flags {
			t.Setenv(f.Envs[0], "")
		}
		if have := parse(args); !reflect.DeepEqual(have, want) {
			t.Errorf("%s has %+v; want %+v", verb.Name, have, want)
		}
	}
	if client, err := (dirFlag{}).client(); err != nil || client.Dir != "/run/pluto" {
		t.Errorf("an empty --rundir gives %q, %v", client.Dir, err)
	}
}

func TestFlagsComeBeforeVariables(t *testing.T) {
	t.Setenv("PLUTO_SUPERVISOR_KEEP_FOR", "1h")
	t.Setenv("PLUTO_SUPERVISOR_ON_STOP", "teardown")
	var c cli
	parser, err := newParser(&c)
	if err == nil {
		_, err = parser.Parse([]string{"run", "--on-stop", "keep", "--", "--virtual-private", "%v4:10.0.0.0/8,%v4:192.168.0.0/16"})
	}
	if err != nil || c.Run.OnStop != "keep" || time.Duration(c.Run.KeepFor) != time.Hour || len(c.Run.PlutoArgs) != 2 {
		t.Errorf("have %+v, %v", c.Run, err)
	}
}
