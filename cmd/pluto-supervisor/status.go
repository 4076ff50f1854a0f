package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/status"
)

type statusCommand struct {
	Name string `arg:"" optional:"" help:"A connection to show in full, with what to do about its error."`
	dirFlag
	JSON  bool `help:"Print JSON."`
	Names bool `help:"Print only the connections' names, one on each line."`
	All   bool `help:"List every connection, also on a terminal, which otherwise gets the first 40."`
}

func (c *statusCommand) Run() error {
	client, err := c.client()
	if err != nil {
		return err
	}
	text, err := client.Status(context.Background())
	if err != nil {
		return err
	}
	if c.JSON && c.Name == "" {
		_, err = os.Stdout.Write(text)
		return err
	}
	var status status.Status
	if err := json.Unmarshal(text, &status); err != nil {
		return fmt.Errorf("reading the supervisor's status: %w", err)
	}
	if c.Names {
		return status.WriteNames(os.Stdout)
	}
	if c.Name != "" {
		return c.printOne(status)
	}
	if _, err := unix.IoctlGetTermios(int(os.Stdout.Fd()), unix.TCGETS); err == nil && !c.All {
		const screenful = 40
		return status.WriteShortTable(os.Stdout, screenful)
	}
	return status.WriteTable(os.Stdout)
}

func (c *statusCommand) printOne(status status.Status) error {
	status, err := status.Only(c.Name)
	if err != nil {
		return err
	}
	if !c.JSON {
		return status.WriteDetails(os.Stdout)
	}
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(status)
}
