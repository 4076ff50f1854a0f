package whack_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

// These tests read what each build has said in the lab's scenario TestRecordWhatEachBuildSays. The same history must read the same on all.

func TestEachBuildsListingReadsTheSame(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		listing := whack.ParseListing(whack.Reply(b.File("status.txt")))
		if len(listing.Unread) > 0 || len(listing.Interfaces) == 0 {
			t.Errorf("have %d interfaces, and can't read %q", len(listing.Interfaces), listing.Unread)
		}
		var have []string
		for _, c := range listing.Connections {
			have = append(have, fmt.Sprintf("%s: %v to %v, routed %v, tunnel %v", c.Name, c.Local.Host, c.Remote.Host, c.Routed, c.Tunnelled))
		}
		for _, s := range listing.States {
			switch {
			case s.Opening():
				have = append(have, s.Name+": opening")
			case s.IsIKEv2Child() && len(s.SAs) == 2 && s.Parent != 0:
				have = append(have, s.Name+": Child SA")
			case s.IsIKE():
				have = append(have, s.Name+": IKE SA")
			case !s.IsChild():
				have = append(have, s.Name+": "+s.Phase)
			}
		}
		slices.Sort(have)
		want := []string{
			"absent: 192.0.2.1 to 192.0.2.99, routed false, tunnel false", "absent: opening",
			"first: 192.0.2.1 to 192.0.2.2, routed true, tunnel true", "first: Child SA", "first: IKE SA",
			"named: 192.0.2.1 to 192.0.2.98, routed true, tunnel false",
			"second: 192.0.2.1 to 192.0.2.2, routed true, tunnel true", "second: Child SA",
			"template: 192.0.2.1 to 192.0.2.2, routed true, tunnel true", "template: 192.0.2.1 to invalid IP, routed false, tunnel false",
			"template: Child SA", "template: IKE SA",
		}
		if diff := cmp.Diff(want, have); diff != "" {
			t.Error(diff)
		}
	})
}

func TestEachBuildsLogTellsWhoInitiated(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		var roles whack.Roles
		var have []string
		for line := range strings.Lines(b.File("log.txt")) {
			line = roles.Complete(strings.TrimSpace(line))
			if e, ok := whack.ParseEstablished(line); ok {
				have = append(have, fmt.Sprintf("%s, by us: %v", e.Name, e.Initiator))
			} else if name, _ := whack.ParseInstalling(line); name != "" {
				have = append(have, "installing "+name)
			}
		}
		want := []string{"installing first", "first, by us: true", "second, by us: true", "template, by us: false"}
		if diff := cmp.Diff(want, have); diff != "" {
			t.Error(diff)
		}
	})
}
