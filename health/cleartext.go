package health

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/intent"
)

// This file is the doctor's warning before a switch or an upgrade: traffic that passes in the clear now, and that the guards will drop.

const cleartextCheck = "cleartext"

// cleartext says nothing where no pluto runs, or where its supervisor has these guards already.
func (d *Doctor) cleartext(ctx context.Context, install libreswan.Install, autos map[string]libreswan.Auto) {
	if rundir.Missing(d.Dir.Gate()) || d.supervisorCloses(ctx) {
		return
	}
	conns, policies, err := d.readPlutoAndKernel(ctx, install)
	if err != nil {
		d.note(cleartextCheck, "", Warn, fmt.Errorf("can't tell what is in the clear now and would be blocked: %w", err), "run doctor again as root, while pluto answers")
		return
	}
	var sending, accepting []string
	for _, e := range exposures(conns, autos, policies) {
		if len(e.outbound) > 0 {
			sending = append(sending, fmt.Sprintf("connection %q sends %s in the clear now, which this release would block until its tunnel is up", e.name, strings.Join(e.outbound, ", ")))
		} else {
			accepting = append(accepting, fmt.Sprintf("%q", e.name))
		}
	}
	for i, text := range sending {
		finding := Finding{Warn, cleartextCheck, text, ""}
		if i == len(sending)-1 {
			finding.Remedy = "bring those tunnels up first; if one's traffic is to pass in the clear without it, give its section failureshunt=passthrough or auto=add"
		}
		d.findings = append(d.findings, finding)
	}
	if accepting != nil {
		text := "these connections send no cleartext and still accept it from their peers' subnets, which this release would drop: " + strings.Join(accepting, ", ")
		d.note(cleartextCheck, "", Warn, errors.New(text), "nothing, unless such a peer sends in the clear on purpose: then give that traffic a type=passthrough section")
	}
	if sending == nil && accepting == nil {
		d.note(cleartextCheck, "no loaded connection has traffic in the clear that this release would block", OK, nil, "")
	}
}

// supervisorCloses goes by a field that the status has had for as long as the guards have followed the intent.
func (d *Doctor) supervisorCloses(ctx context.Context) bool {
	var shown status.Status
	text, err := Client{Dir: d.Dir}.Status(ctx)
	return err == nil && json.Unmarshal(text, &shown) == nil && shown.Closed != nil
}

func (d *Doctor) readPlutoAndKernel(ctx context.Context, install libreswan.Install) (*whack.Loaded, []xfrm.Policy, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	listing, err := d.Reaper.Output(ctx, install.Whack, append(install.SocketArgs(d.Dir.Gate()), "--status")...)
	if err != nil {
		return nil, nil, err
	}
	kernel, err := xfrm.Open()
	if err != nil {
		return nil, nil, err
	}
	defer kernel.Close()
	dump, err := kernel.Dump()
	return whack.LoadedIn(whack.ParseListing(whack.Reply(listing))), dump.Policies, err
}

// An exposure is a connection with a guard that would take packets which no policy takes now. It has outbound selectors, or is inbound only.
type exposure struct {
	name     string
	outbound []string
}

// exposures needs no priorities, since any policy that is there now goes ahead of a guard.
func exposures(conns *whack.Loaded, autos map[string]libreswan.Auto, policies []xfrm.Policy) (all []exposure) {
	exact := make(map[xfrm.Key]bool, len(policies))
	for _, p := range policies {
		exact[p.Key] = true
	}
	hasPolicy := func(key xfrm.Key) bool {
		key.User = 0
		return exact[key] || slices.ContainsFunc(policies, func(p xfrm.Policy) bool {
			return p.Dir == key.Dir && p.IfID == key.IfID && key.Mark.Value&p.Mark.Mask == p.Mark.Value && p.Contains(key.Selector)
		})
	}
	for _, c := range conns.Connections {
		// A tunnel has policies both ways. Its peer may have left out a part of the subnets, and no guard closes that.
		if c.Unoriented || c.Tunnelled {
			continue
		}
		traffic := guard.TrafficOf(c)
		inForce := intent.Entry{Auto: autos[whack.Section(c.Name)]}.InForce() || c.Routed
		guards := guard.For(guard.Intent{Connections: []guard.Connection{{Name: c.Name, Traffic: traffic, InForce: inForce}}})
		e, inbound := exposure{name: c.Name}, false
		for _, key := range traffic.Keys() {
			if key.User = guard.User; guards[key].Block && !hasPolicy(key) {
				e.outbound = append(e.outbound, key.Selector.String())
			}
		}
		for key, p := range guards {
			inbound = inbound || p.Block && key.Dir != xfrm.Out && !hasPolicy(key)
		}
		if inbound || e.outbound != nil {
			all = append(all, e)
		}
	}
	return all
}
