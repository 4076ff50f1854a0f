package status

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"pluto-supervisor/internal/whack"
)

// A Connection is one of pluto's, or one that it should have.
type Connection struct {
	Name   string          `json:"name"`
	State  ConnectionState `json:"state"`
	Origin string          `json:"origin"`
	// Wanted is set if it should be up.
	Wanted   bool   `json:"wanted"`
	InBytes  uint64 `json:"in_bytes"`
	OutBytes uint64 `json:"out_bytes"`
	Detail   string `json:"detail,omitempty"`
	// Request is the one that pluto has not finished, and Since is when that, or being stuck, began.
	Request    string    `json:"request,omitempty"`
	Since      time.Time `json:"since,omitzero"`
	AgeSeconds float64   `json:"age_seconds,omitempty"`

	StateSince time.Time `json:"state_since,omitzero"`
	// Up is set if it has SAs that work, be they pluto's or a bridge's. Unlike the state, that stays the same from one attempt to the next.
	Up        bool      `json:"up"`
	UpChanged time.Time `json:"up_changed,omitzero"`
	// AwaitsPeer is set if it is bridged for a peer such as a road warrior, who need not be there to be called.
	AwaitsPeer bool `json:"awaits_peer,omitempty"`

	Local     string `json:"local,omitempty"`
	Peers     List   `json:"peers"`
	Selectors List   `json:"selectors"`

	Traffic Traffic `json:"traffic,omitempty"`
	// Leaking is set if it is meant to protect its packets, and they leave unprotected.
	Leaking      bool      `json:"leaking,omitempty"`
	LastReceived time.Time `json:"last_received,omitzero"`
	// SilentSince is set if it is bridged, and has gone on sending without receiving since then.
	SilentSince time.Time `json:"silent_since,omitzero"`
	LastError   Failure   `json:"last_error,omitzero"`
	// Failures counts those that it has had, under earlier supervisors too.
	Failures uint64 `json:"failures"`
	// Template is set if any peer may call it.
	Template bool `json:"template,omitempty"`
}

// HasFailedOfLate is false again after a while. A peer that calls in may fail once and go away, which is no trouble for good.
func (c Connection) HasFailedOfLate(now time.Time) bool {
	const recent = 10 * time.Minute
	return c.Reason() != "" && now.Sub(c.LastError.Time) < recent
}

// Traffic is what happens to a connection's outbound packets.
type Traffic string

// The fates of a packet, from the safest to the least safe. With Passthrough a policy lets it leave in the clear, and with Cleartext there is none.
const (
	Protected   Traffic = "protected"
	Blocked     Traffic = "blocked"
	Passthrough Traffic = "passthrough"
	Cleartext   Traffic = "cleartext"
)

// A Failure is why a connection has last failed. The zero one is for none.
type Failure struct {
	Time   time.Time    `json:"time"`
	Reason whack.Reason `json:"reason"`
	// Line is pluto's own, if it has said anything.
	Line string `json:"line,omitempty"`
	// Current is set unless the connection has got over it.
	Current bool `json:"current"`
}

// Reason is that of the connection's error, if that is current.
func (c Connection) Reason() whack.Reason {
	if !c.LastError.Current {
		return ""
	}
	return c.LastError.Reason
}

// A List is an array of strings in JSON. It is one string in Go, so that connections can be compared with ==.
type List string

// ListOf takes items that have no newline.
func ListOf(items ...string) List { return List(strings.Join(items, "\n")) }

// Items is never nil.
func (l List) Items() []string {
	if l == "" {
		return []string{}
	}
	return strings.Split(string(l), "\n")
}

// MarshalJSON implements json.Marshaler.
func (l List) MarshalJSON() ([]byte, error) { return json.Marshal(l.Items()) }

// UnmarshalJSON implements json.Unmarshaler.
func (l *List) UnmarshalJSON(data []byte) error {
	var items []string
	err := json.Unmarshal(data, &items)
	*l = ListOf(items...)
	return err
}

// Aged has AgeSeconds as of now.
func (c Connection) Aged() Connection {
	if !c.Since.IsZero() {
		c.AgeSeconds = time.Since(c.Since).Seconds()
	}
	return c
}

// Summary says in a few words what state it is in, and why.
func (c Connection) Summary() string {
	summary := fmt.Sprintf("connection %q is %s", c.Name, c.State)
	switch {
	case c.State == Up && c.Traffic == Blocked:
		return summary + ", and a policy blocks its packets"
	case c.Detail != "":
		return summary + ": " + c.Detail
	case c.Reason() != "":
		return summary + ": " + InWords(c.Reason())
	}
	return summary
}
