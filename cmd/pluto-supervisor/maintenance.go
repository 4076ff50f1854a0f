package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/status"
)

// This file has the verbs for one connection's upkeep, and for its past.

type connectionArg struct {
	Name string `arg:"" help:"A connection, or a section with several subnets."`
	dirFlag
}

func (c connectionArg) order(give func(health.Client, context.Context, string) (status.Maintained, error)) error {
	client, err := c.client()
	if err != nil {
		return err
	}
	result, err := give(client, context.Background(), c.Name)
	if err != nil {
		return err
	}
	return result.WriteText(os.Stdout)
}

type suspendCommand struct{ connectionArg }

func (c *suspendCommand) Run() error { return c.order(health.Client.Suspend) }

type resumeCommand struct{ connectionArg }

func (c *resumeCommand) Run() error { return c.order(health.Client.Resume) }

type renewCommand struct {
	connectionArg
	Wait duration `default:"30s" help:"Fail unless its traffic is on new SAs within this time."`
}

func (c *renewCommand) Run() error {
	return c.order(func(client health.Client, ctx context.Context, name string) (status.Maintained, error) {
		return client.Renew(ctx, name, time.Duration(c.Wait))
	})
}

type historyCommand struct {
	Name string `arg:"" optional:"" help:"A connection or section. Pluto's restarts are listed for each."`
	dirFlag
	Since moment `placeholder:"WHEN" help:"Leave out what is older: a duration such as 12h, or a local time such as 2026-12-30 or \"2026-12-30 22:00\"."`
	JSON  bool   `help:"Print JSON."`
}

// A moment is a time, or a duration before now.
type moment struct{ at time.Time }

func (m *moment) UnmarshalText(text []byte) error {
	if ago, err := time.ParseDuration(string(text)); err == nil && ago > 0 {
		m.at = time.Now().Add(-ago)
		return nil
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, "2006-01-02 15:04", time.DateOnly} {
		if at, err := time.ParseInLocation(layout, string(text), time.Local); err == nil {
			m.at = at
			return nil
		}
	}
	return fmt.Errorf(`%q is no time: write a duration such as 90m or 48h, or a time such as 2026-12-30 or "2026-12-30 22:00"`, text)
}

func (c *historyCommand) Run() error {
	client, err := c.client()
	if err != nil {
		return err
	}
	events, err := client.History(context.Background(), c.Name, c.Since.at)
	if err != nil {
		return err
	}
	if !c.JSON {
		return status.WriteHistory(os.Stdout, events)
	}
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(events)
}
