// Command record prints the tape of the installed Libreswan's whack and addconn. It runs no pluto.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

func main() {
	if err := record(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func record(ctx context.Context) error {
	reaper, err := proc.NewReaper()
	if err != nil {
		return err
	}
	install, err := libreswan.Locate(reaper, os.Getenv("PLUTO_SUPERVISOR_EXECDIR"))
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "record")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	socket := scratch + "/tape"
	relay, err := whack.LearnRelay(ctx, install, socket)
	if err != nil {
		return err
	}
	tape, err := whacktest.Record(ctx, whack.Recorder{Install: install, Socket: socket, Network: relay.Network()})
	if err != nil {
		return err
	}
	out := json.NewEncoder(os.Stdout)
	out.SetIndent("", "\t")
	return out.Encode(tape)
}
