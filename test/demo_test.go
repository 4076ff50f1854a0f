package test

import (
	"fmt"
	"os"
	"testing"
	"text/tabwriter"
	"time"

	"pluto-supervisor/test/lab"
)

// TestDemo is `make demo`.
func TestDemo(t *testing.T) {
	const rate = 200
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "Libreswan\tstarted by\tlost out\tlost in\tdark\tcleartext")
	for _, v := range lab.Versions {
		run := func(starter string, crash func(*testing.T) *lab.Flow) (loss lab.Loss) {
			fmt.Printf("demo: killing Libreswan %s's pluto under %s\n", v.Name, starter)
			t.Run(v.Name+" "+starter, func(t *testing.T) { loss = crash(t).Measure() })
			fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%v\t%d\n", v.Name, starter, loss.Out, loss.In, loss.Dark.Round(time.Millisecond), loss.Cleartext)
			return loss
		}
		stock := run("the stock script", func(t *testing.T) *lab.Flow { return stockCrash(t, v, rate) })
		supervised := run("pluto-supervisor", func(t *testing.T) *lab.Flow {
			p := newPair(t, v)
			p.a.useStockUpdown()
			p.start().connect(cable{}).Pause(true)
			flow := p.Flow(p.a.Client(0), p.b.Client(0), rate).Begin()
			before := p.a.settled()
			p.a.crash()
			p.a.handedOver(before)
			return flow
		})
		if supervised.Cleartext > 0 || supervised.Dark >= stock.Dark {
			t.Errorf("supervised: %v; stock: %v", supervised, stock)
		}
	}
	fmt.Printf("\nkill -9 of pluto, one tunnel, %d datagrams a second each way:\n\n", rate)
	fmt.Fprintln(table)
	lab.Must(t, table.Flush())
}
