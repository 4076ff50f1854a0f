package intent

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
)

// A draft is one connection of a config, from 10.1.0.0/24 to a subnet.
type draft struct {
	name, subnet string
	auto         libreswan.Auto
	shape        whack.Shape
}

func listingOf(config []draft) (*whack.Loaded, map[string]libreswan.Auto) {
	end := func(host, subnet string) whack.End {
		return whack.End{Host: netip.MustParseAddr(host), Subnets: []whack.Subnet{{Prefix: netip.MustParsePrefix(subnet)}}}
	}
	var conns []whack.Connection
	autos := map[string]libreswan.Auto{}
	for _, d := range config {
		conns = append(conns, whack.Connection{Name: d.name, Parsed: true, Local: end("192.0.2.1", "10.1.0.0/24"), Remote: end("192.0.2.2", d.subnet), Shape: d.shape})
		autos[whack.Section(d.name)] = d.auto
	}
	return whack.NewLoaded(conns), autos
}

func inWords(losses []Loss) (lines []string) {
	for _, loss := range losses {
		for _, selector := range loss.Selectors {
			lines = append(lines, fmt.Sprint(loss.Name, " ", selector.Dst, map[bool]string{true: " blocked", false: " clear"}[loss.StaysClosed]))
		}
	}
	return lines
}

func TestWhatIsForeseenIsLostAndWhatIsCalledBlockedStaysClosed(t *testing.T) {
	const start, loadOnly, subnet, other = libreswan.AutoStart, libreswan.AutoAdd, "10.2.0.0/24", "10.2.9.0/24"
	c := draft{name: "c", subnet: subnet, auto: start}
	standby := draft{name: "standby", subnet: subnet, auto: loadOnly}
	lan := draft{"lan", "10.0.0.0/8", libreswan.AutoRoute, whack.Shape{Passthrough: true}}
	for name, tt := range map[string]struct {
		before, after []draft
		openOnRemove  bool
		want          []string
	}{
		"removed":                       {before: []draft{c}, want: []string{"c 10.2.0.0/24 blocked"}},
		"removed, and told to open":     {before: []draft{c}, openOnRemove: true, want: []string{"c 10.2.0.0/24 clear"}},
		"mistyped":                      {before: []draft{c}, after: []draft{{name: "c", subnet: other, auto: start}}, want: []string{"c 10.2.0.0/24 blocked"}},
		"narrowed":                      {before: []draft{c}, after: []draft{{name: "c", subnet: "10.2.0.0/25", auto: start}}, want: []string{"c 10.2.0.0/24 blocked"}},
		"widened":                       {before: []draft{c}, after: []draft{{name: "c", subnet: "10.2.0.0/16", auto: start}}},
		"renamed":                       {before: []draft{c}, after: []draft{{name: "d", subnet: subnet, auto: start}}},
		"only loaded":                   {before: []draft{standby}, want: []string{"standby 10.2.0.0/24 clear"}},
		"only loaded, and renamed":      {before: []draft{standby}, after: []draft{{name: "d", subnet: subnet, auto: loadOnly}}},
		"a standby is left":             {before: []draft{c, standby}, after: []draft{standby}, want: []string{"c 10.2.0.0/24 blocked"}},
		"its standby goes too":          {before: []draft{standby, c}, want: []string{"c 10.2.0.0/24 blocked"}},
		"it asks for cleartext":         {before: []draft{{"c", subnet, start, whack.Shape{FailsOpen: true}}}, want: []string{"c 10.2.0.0/24 clear"}},
		"a wider passthrough takes it":  {before: []draft{c, lan}, after: []draft{lan}, want: []string{"c 10.2.0.0/24 clear"}},
		"a passthrough has no tunnel":   {before: []draft{lan}},
		"the first of two subnets goes": {before: []draft{{name: "c/1x1", subnet: subnet, auto: start}, {name: "c/1x2", subnet: other, auto: start}}, after: []draft{{name: "c/1x1", subnet: other, auto: start}}, want: []string{"c/1x1 10.2.0.0/24 blocked"}},
	} {
		t.Run(name, func(t *testing.T) {
			l := open(t, t.TempDir())
			defer l.Close()
			if tt.openOnRemove {
				l.OpenOnRemove()
			}
			l.Enrol(listingOf(tt.before))
			before := l.Entries()
			conns, autos := listingOf(tt.after)
			edited := map[string]bool{"c": true, "d": true, "standby": true, "lan": true}
			foreseen := l.Foresee(edited, conns.Connections, autos)
			if diff := cmp.Diff(tt.want, inWords(l.Losses(before, foreseen))); diff != "" {
				t.Errorf("foreseen:\n%s", diff)
			}

			l.Enrol(conns, autos)
			l.KeepClosed(func(name string) bool { return !conns.Has(name) })
			l.Revise(func(e *Entry) bool { return conns.Has(e.Name) })
			losses := l.Losses(before, l.Entries())
			if diff := cmp.Diff(tt.want, inWords(losses)); diff != "" {
				t.Errorf("afterwards:\n%s", diff)
			}
			var calledBlocked, closed []Loss
			for _, loss := range losses {
				if loss.StaysClosed {
					calledBlocked = append(calledBlocked, loss)
				}
			}
			for _, c := range l.Closed() {
				closed = append(closed, Loss{c.Name, c.Traffic, true})
			}
			if diff := cmp.Diff(inWords(calledBlocked), inWords(closed)); diff != "" {
				t.Errorf("called blocked (-), and left closed (+):\n%s", diff)
			}
		})
	}
}

func TestAClientsDeleteIsNoLoss(t *testing.T) {
	l := open(t, t.TempDir())
	defer l.Close()
	l.Enrol(listingOf([]draft{{name: "c", subnet: "10.2.0.0/24", auto: libreswan.AutoStart}}))
	before := l.Entries()
	l.Record(Request{Ops: whack.Delete, Name: "c"})
	if losses := l.Losses(before, l.Entries()); len(losses) > 0 {
		t.Errorf("have %v", inWords(losses))
	}
}

func TestAnEditToAutoAddOpensASubnetAndSaysSo(t *testing.T) {
	l := open(t, t.TempDir())
	defer l.Close()
	l.Enrol(listingOf([]draft{{name: "c", subnet: "10.2.0.0/24", auto: libreswan.AutoStart}}))
	before := l.Entries()
	l.Enrol(listingOf([]draft{{name: "c", subnet: "10.2.0.0/24", auto: libreswan.AutoAdd}}))
	if losses := l.Losses(before, l.Entries()); len(losses) != 1 || losses[0].StaysClosed {
		t.Errorf("have %v", inWords(losses))
	}
}
