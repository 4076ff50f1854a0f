package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/supervisor"
)

// detachedVariable tells the background process that its descriptor 3 takes the result of its start.
const detachedVariable = "_PLUTO_SUPERVISOR_DETACHED"

// asPluto is main under the name "pluto": the arguments are all pluto's, and our flags come from their variables.
func asPluto(args libreswan.Args) int {
	var c cli
	parser, err := newParser(&c)
	if err != nil {
		return fail(err)
	}
	flags := []string{"run"}
	if os.Getenv("PLUTO_SUPERVISOR_ON_STOP") == "" {
		flags = append(flags, "--on-stop=teardown") // as SIGTERM does to pluto
	}
	if _, err := parser.Parse(flags); err != nil {
		return fail(usageError{err})
	}
	c.Run.PlutoArgs = args

	var result supervisor.StartError
	switch {
	case endsAtOnce(args):
		var install libreswan.Install
		if install, err = libreswan.Locate(nil, c.Run.Execdir); err == nil {
			err = syscall.Exec(install.Pluto, append([]string{os.Args[0]}, args...), os.Environ())
		}
		result = resultOf(err)
	case os.Getenv(detachedVariable) != "":
		return inBackground(&c.Run)
	case args.Has(libreswan.OptNoFork):
		result = resultOf(c.Run.supervise(func() {}))
	default:
		result = detach(args)
	}
	if result.Message != "" {
		fmt.Fprintln(os.Stderr, result.Message)
	}
	return result.Code
}

func resultOf(err error) supervisor.StartError {
	if err == nil {
		return supervisor.StartError{}
	}
	if refusal, ok := errors.AsType[*supervisor.StartError](err); ok {
		return *refusal
	}
	result := supervisor.StartError{Code: exitFailure, Message: fmt.Sprint(name, ": ", err)}
	if _, busy := errors.AsType[*rundir.BusyError](err); busy {
		result.Code = libreswan.ExitBusy
	}
	return result
}

// detach starts the supervisor in a session of its own, with none of the caller's pipes, and waits for the result of its start.
func detach(args libreswan.Args) supervisor.StartError {
	self, selfErr := os.Executable()
	reaper, reaperErr := proc.NewReaper()
	null, nullErr := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	reader, writer, pipeErr := os.Pipe()
	if err := errors.Join(selfErr, reaperErr, nullErr, pipeErr, proc.WithholdFiles()); err != nil {
		return resultOf(err)
	}
	child, err := reaper.Start(proc.Spec{
		Path: self, Args: append([]string{os.Args[0]}, args...), Env: append(proc.Environ(), detachedVariable+"=1"),
		Files: []*os.File{null, null, writer}, Detach: true,
	})
	if writer.Close(); err != nil {
		return resultOf(err)
	}
	var result supervisor.StartError
	text, _ := io.ReadAll(reader)
	if json.Unmarshal(text, &result) != nil {
		return resultOf(fmt.Errorf("the supervisor %v before pluto was ready", child.Wait()))
	}
	if result.Code != 0 {
		child.Wait() // so that the caller can try again at once
	}
	return result
}

func inBackground(c *runCommand) int {
	const resultDescriptor = 3
	syscall.CloseOnExec(resultDescriptor)
	caller := os.NewFile(resultDescriptor, "result")
	tell := func(result supervisor.StartError) {
		_ = json.NewEncoder(caller).Encode(result) // only the first arrives
		caller.Close()
	}
	// Where pluto itself would log, now that there is no standard error.
	c.syslog = true
	result := resultOf(errors.Join(os.Unsetenv(detachedVariable), c.supervise(func() { tell(supervisor.StartError{}) })))
	tell(result)
	return result.Code
}
