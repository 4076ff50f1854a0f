package pluto

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
)

// This file has addconn turn the sections of a config into requests.

// Definitions has the requests for each connection that addconn makes of some sections: its add, and then its keys.
// None of those routes or initiates.
type Definitions struct {
	// Names are in the order of the config.
	Names    []string
	Requests map[string][][]byte
	// Starts has the requests by which addconn acts on auto=start, if it was asked for all sections.
	Starts map[string]whack.Request
}

// DefinitionsIn sorts what addconn has sent.
func DefinitionsIn(protocol *whack.Protocol, sent [][]byte) Definitions {
	d, name := Definitions{Requests: map[string][][]byte{}, Starts: map[string]whack.Request{}}, ""
	for _, data := range sent {
		r, err := protocol.Parse(data)
		if err == nil && r.Ops.Has(whack.Initiate) {
			d.Starts[r.Name] = r
		}
		switch {
		case err == nil && r.Ops.Has(whack.Add):
			if name = r.Name; d.Requests[name] == nil {
				d.Names = append(d.Names, name)
			}
			d.Requests[name] = [][]byte{protocol.Definition(r)}
		case err == nil && r.Ops.Has(whack.Key) && name != "":
			d.Requests[name] = append(d.Requests[name], data)
		}
	}
	return d
}

// With adds connections that were read by name. No name may be in both.
func (d Definitions) With(more Definitions) Definitions {
	all := Definitions{Names: slices.Concat(d.Names, more.Names), Requests: map[string][][]byte{}, Starts: d.Starts}
	maps.Copy(all.Requests, d.Requests)
	maps.Copy(all.Requests, more.Requests)
	return all
}

// Of has only the connections that are made of those sections.
func (d Definitions) Of(sections map[string]bool) Definitions {
	some := Definitions{Requests: map[string][][]byte{}, Starts: maps.Clone(d.Starts)}
	maps.DeleteFunc(some.Starts, func(name string, _ whack.Request) bool { return !sections[whack.Section(name)] })
	for _, name := range d.Names {
		if sections[whack.Section(name)] {
			some.Names, some.Requests[name] = append(some.Names, name), d.Requests[name]
		}
	}
	return some
}

// Sections names those that the connections are made of.
func (d Definitions) Sections() map[string]bool {
	sections := map[string]bool{}
	for _, name := range d.Names {
		sections[whack.Section(name)] = true
	}
	return sections
}

// Load gives pluto the connections, and returns its words on each section that it rejects.
// A pluto that dies ends a reply as if it had rejected the request, so with an error the last of those say nothing.
func (d Definitions) Load(ctx context.Context, pluto whack.Pluto) (rejected map[string]string, err error) {
	var requests []whack.Request
	for _, name := range d.Names {
		requests = append(requests, whack.Request{Ops: whack.Add, Name: name, Bytes: d.Requests[name][0]})
		for _, key := range d.Requests[name][1:] {
			requests = append(requests, whack.Request{Ops: whack.Key, Name: name, Bytes: key})
		}
	}
	rejected = map[string]string{}
	err = pluto.DoAll(ctx, requests, func(i int, reply whack.Reply) {
		section := whack.Section(requests[i].Name)
		if rejected[section] == "" && (reply.Err() != nil || requests[i].Ops == whack.Add && !reply.Added()) {
			rejected[section] = reply.Failure()
		}
	})
	if err == nil {
		err = pluto.Probe(ctx)
	}
	return rejected, err
}

func (in *installation) Define(ctx context.Context, build *Build, config *libreswan.Config, sections []string) (all Definitions, said string) {
	for _, source := range config.Sources(sections) {
		err := in.withCopy(ctx, source.Config, func(w workplace) {
			some, words := w.define(ctx, build, append([]string{"--"}, source.Sections...)...)
			all, said = all.With(some), said+words
		})
		if err != nil {
			said += err.Error() + "\n"
		}
	}
	return all, said
}

// A workplace is a directory that one reading of a config has to itself, and the copy of the config in it.
type workplace struct {
	install libreswan.Install
	dir     string
	copy    libreswan.Copy
}

// workplaces has the names of those that are free. They are no longer than that of pluto's own directory, so sockets fit in them too.
func workplaces() chan string {
	const most = 4
	names := make(chan string, most)
	for i := range most {
		names <- fmt.Sprint("work", i)
	}
	return names
}

// withCopy calls use, unless the copy can't be made. Unlike pluto's own directory, a workplace outlasts a recovery.
func (in *installation) withCopy(ctx context.Context, config *libreswan.Config, use func(workplace)) (err error) {
	w := workplace{install: in.config.Install}
	select {
	case name := <-in.workplaces:
		defer func() { in.workplaces <- name }()
		w.dir = filepath.Join(string(in.config.Dir), name)
	case <-ctx.Done():
		return ctx.Err()
	}
	// A supervisor that was killed may have left it.
	if err := errors.Join(os.RemoveAll(w.dir), os.Mkdir(w.dir, 0o700)); err != nil {
		return fmt.Errorf("making room to read the config: %w: make %s writable", err, in.config.Dir)
	}
	defer os.RemoveAll(w.dir)
	if w.copy, err = config.CopyTo(filepath.Join(w.dir, "config")); err == nil {
		use(w)
	}
	return err
}

// define runs addconn with those arguments. What it can't read is missing from the result.
func (w workplace) define(ctx context.Context, build *Build, args ...string) (_ Definitions, said string) {
	recorder := whack.Recorder{Install: w.install, Socket: filepath.Join(w.dir, "tape.ctl"), Network: build.Protocol.Network()}
	sent, said, _ := recorder.Addconn(ctx, w.copy.Root, args...)
	return DefinitionsIn(build.Protocol, sent), w.copy.Restate(said)
}
