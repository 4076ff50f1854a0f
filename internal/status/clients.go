package status

import (
	"cmp"
	"fmt"
	"time"
)

// A Client is one peer of a template.
type Client struct {
	Connection string `json:"connection"`
	// Identity is its ID, or its XAUTH user name. It is empty if that has ended with an earlier pluto.
	Identity string `json:"identity"`
	Address  string `json:"address"`
	Lease    string `json:"lease,omitempty"`
	// State is Up or Bridged.
	State    ConnectionState `json:"state"`
	Since    time.Time       `json:"since"`
	InBytes  uint64          `json:"in_bytes"`
	OutBytes uint64          `json:"out_bytes"`
}

// A Pool is a range of addresses to lease. Connections that name the same range share it.
type Pool struct {
	Range       string `json:"range"`
	Connections List   `json:"connections"`
	Used        uint64 `json:"used"`
	Free        uint64 `json:"free"`
}

func (p Pool) line() string { return fmt.Sprintf("%s: %d used, %d free", p.Range, p.Used, p.Free) }

func clientsTable(clients []Client, now time.Time) string {
	var g grid
	g.add("IDENTITY", "ADDRESS", "LEASE", "FOR", "IN", "OUT", "STATE")
	for _, c := range clients {
		g.add(cmp.Or(c.Identity, "-"), c.Address, cmp.Or(c.Lease, "-"), age(c.Since, now), size(c.InBytes), size(c.OutBytes), string(c.State))
	}
	return g.text(3, 4, 5)
}
