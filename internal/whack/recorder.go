package whack

import (
	"bytes"
	"context"
	"net"
	"os"
	"time"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/libreswan"
)

// Clients are the whack and addconn of one build, as calibration asks them.
type Clients interface {
	// Whack returns what whack sends for args, and Printed what it prints for them.
	Whack(ctx context.Context, args libreswan.Args) ([][]byte, error)
	Printed(ctx context.Context, args ...string) (string, error)
	// Config returns what addconn sends for the text of a config file.
	Config(ctx context.Context, text string, args ...string) ([][]byte, error)
	// SocketType is as package net names it.
	SocketType() string
	// Program is bytes that differ between any two builds.
	Program() ([]byte, error)
}

// A Recorder has whack or addconn encode requests, with no pluto to hear them. Only one may use a socket at a time.
type Recorder struct {
	Install         libreswan.Install
	Socket, Network string
}

// Whack implements Clients.
func (r Recorder) Whack(ctx context.Context, args libreswan.Args) ([][]byte, error) {
	return r.record(ctx, r.Install.Whack, args.Without(libreswan.OptCtlSocket, libreswan.OptRundir))
}

// Printed implements Clients.
func (r Recorder) Printed(ctx context.Context, args ...string) (string, error) {
	return r.Install.Reaper.Run(ctx, r.Install.Whack, append(r.Install.SocketArgs(r.Socket), args...)...)
}

// SocketType implements Clients.
func (r Recorder) SocketType() string { return r.Network }

// Program implements Clients.
func (r Recorder) Program() ([]byte, error) { return bounded.Program.Read(r.Install.Whack) }

// Addconn returns what addconn sends for a config file, and what it prints, even if it then fails over some connections.
func (r Recorder) Addconn(ctx context.Context, config string, args ...string) (requests [][]byte, said string, err error) {
	return r.run(ctx, r.Install.Addconn, append([]string{"--config", config}, args...))
}

// Config implements Clients.
func (r Recorder) Config(ctx context.Context, text string, args ...string) ([][]byte, error) {
	config := r.Socket + ".conf"
	defer os.Remove(config)
	if err := os.WriteFile(config, []byte(text), 0o600); err != nil {
		return nil, err
	}
	return r.record(ctx, r.Install.Addconn, append([]string{"--config", config}, args...))
}

func (r Recorder) record(ctx context.Context, program string, args []string) ([][]byte, error) {
	requests, _, err := r.run(ctx, program, args)
	return requests, err
}

func (r Recorder) run(ctx context.Context, program string, args []string) (requests [][]byte, said string, err error) {
	_ = os.Remove(r.Socket)
	listener, err := net.Listen(r.Network, r.Socket)
	if err != nil {
		return nil, "", err
	}
	recorded := make(chan [][]byte)
	go func() {
		var requests [][]byte
		for buf := make([]byte, MaxRequest); ; {
			conn, err := listener.Accept()
			if err != nil {
				recorded <- requests
				return
			}
			// A request is one write, and the client waits for us to hang up.
			_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
			if n, err := conn.Read(buf); err == nil {
				requests = append(requests, bytes.Clone(buf[:n]))
			}
			conn.Close()
		}
	}()
	said, err = r.Install.Reaper.Run(ctx, program, append(r.Install.SocketArgs(r.Socket), args...)...)
	listener.Close()
	return <-recorded, said, err
}
