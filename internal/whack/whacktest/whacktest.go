// Package whacktest has what real builds of Libreswan have said, so that unit tests can use each without running it.
// "make recordings" writes testdata/, with a directory for each version.
package whacktest

import (
	"bytes"
	"context"
	"embed"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
)

//go:embed testdata
var testdata embed.FS

// A Build is one recorded Libreswan. Its methods panic if the recording lacks what a test asks for.
type Build struct {
	Version libreswan.Version
	// Protocol is by real calibration, on the tape.
	Protocol *whack.Protocol
	tape     *Tape
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Builds lists all that are recorded.
var Builds = sync.OnceValue(func() (builds []*Build) {
	for _, dir := range must(testdata.ReadDir("testdata")) {
		b := &Build{Version: libreswan.Version(dir.Name())}
		if err := json.Unmarshal([]byte(b.File("requests.json")), &b.tape); err != nil {
			panic(err)
		}
		var err error
		if b.Protocol, err = b.tape.calibrate(); err != nil {
			panic(fmt.Errorf("calibrating %s: %w", b.Version, err))
		}
		builds = append(builds, b)
	}
	return builds
})

// Version picks one of the Builds.
func Version(version libreswan.Version) *Build {
	return Builds()[slices.IndexFunc(Builds(), func(b *Build) bool { return b.Version == version })]
}

// File is one of the build's recordings.
func (b *Build) File(name string) string {
	return string(must(testdata.ReadFile("testdata/" + string(b.Version) + "/" + name)))
}

// Whack is the request for whack's arguments. If they begin with --name, that may be any name.
func (b *Build) Whack(command string) []byte {
	args, name := strings.Fields(command), ""
	if args[0] == "--name" {
		name, args[1] = args[1], "c"
	}
	request := must(b.tape.Whack(context.Background(), args))[0]
	if name == "" || name == "c" {
		return request
	}
	return b.renamed(request, name)
}

// Calibrating is the request for an option that takes a name, as calibration has sampled it.
func (b *Build) Calibrating(option string) []byte {
	return must(b.tape.Whack(context.Background(), []string{"--name", "calibration", option}))[0]
}

// Add is whack's request to load a connection.
func (b *Build) Add(name string) []byte { return b.renamed(b.Whack(commands[0]), name) }

// Addconn is what addconn sends for a config with one connection: its add first, and on 4.x then what auto= asks for.
func (b *Build) Addconn(name string, auto libreswan.Auto) (requests [][]byte) {
	for _, request := range must(b.tape.Config(context.Background(), section(auto), "--autoall")) {
		if must(b.Protocol.Parse(request)).Name != "" {
			requests = append(requests, b.renamed(request, name))
		}
	}
	return requests
}

func (b *Build) renamed(request []byte, name string) []byte {
	return b.Protocol.Renamed(must(b.Protocol.Parse(request)), name)
}

// WithText appends a string to a request. It must have no zero byte.
func WithText(request, text []byte) []byte { return slices.Concat(request, text, []byte{0}) }

// LastText is the last string of a request.
func LastText(request []byte) []byte {
	request = request[:len(request)-1]
	return request[bytes.LastIndexByte(request, 0)+1:]
}
