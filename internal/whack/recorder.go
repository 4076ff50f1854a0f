package whack

import (
	"bytes"
	"context"
	"net"
	"os"
	"time"

	"pluto-supervisor/internal/libreswan"
)

// A Recorder has whack or addconn encode requests, with no pluto to hear them. Only one may use a socket at a time.
type Recorder struct {
	Install         libreswan.Install
	Socket, Network string
}

// Whack returns what whack sends for args.
func (r Recorder) Whack(ctx context.Context, args libreswan.Args) ([][]byte, error) {
	return r.record(ctx, r.Install.Whack, args.Without(libreswan.OptCtlSocket, libreswan.OptRundir))
}

// Addconn returns what addconn sends for connections of a config file, even if it then fails over some.
func (r Recorder) Addconn(ctx context.Context, config string, names ...string) ([][]byte, error) {
	return r.record(ctx, r.Install.Addconn, append([]string{"--config", config, "--"}, names...))
}

// Section returns the one request that addconn sends for the text of a conn section.
func (r Recorder) Section(ctx context.Context, name, text string) ([]byte, error) {
	return one(r.config(ctx, text, "--", name))
}

// config returns what addconn sends for the text of a config file.
func (r Recorder) config(ctx context.Context, text string, args ...string) ([][]byte, error) {
	config := r.Socket + ".conf"
	defer os.Remove(config)
	if err := os.WriteFile(config, []byte(text), 0o600); err != nil {
		return nil, err
	}
	return r.record(ctx, r.Install.Addconn, append([]string{"--config", config}, args...))
}

func (r Recorder) record(ctx context.Context, program string, args []string) ([][]byte, error) {
	_ = os.Remove(r.Socket)
	listener, err := net.Listen(r.Network, r.Socket)
	if err != nil {
		return nil, err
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
	_, err = r.Install.Reaper.Run(ctx, program, append([]string{"--ctlsocket", r.Socket}, args...)...)
	listener.Close()
	return <-recorded, err
}
