package bugreport

import (
	"fmt"
	"strings"
	"time"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// addKernel prints from a dump, which has no keys to leave out.
func (r *Report) addKernel() {
	counters, err := bounded.Note.Read("/proc/self/net/xfrm_stat")
	r.add("kernel/xfrm_stat.txt", string(counters), err)
	kernel, err := xfrm.Open()
	if err != nil {
		r.add("the kernel's policies and SAs", "", err)
		return
	}
	defer kernel.Close()
	dump, err := kernel.Dump()
	policies, sas := []string{fmt.Sprint(len(dump.Policies), " policies\n")}, []string{fmt.Sprint(len(dump.SAs), " SAs\n")}
	for _, p := range dump.Policies {
		policies = append(policies, describePolicy(p))
	}
	for _, sa := range dump.SAs {
		sas = append(sas, describeSA(sa))
	}
	r.add("kernel/policies.txt", strings.Join(policies, ""), err)
	r.add("kernel/sas.txt", strings.Join(sas, ""), nil)
}

func added(seconds uint64) string { return time.Unix(int64(seconds), 0).Format(time.RFC3339) }

func describePolicy(p xfrm.Policy) string {
	action := "allow"
	if p.Block {
		action = "block"
	}
	text := fmt.Sprintf("%v: %s, priority %d, mark %#x/%#x, if_id %d, added %s, time limit %d%s\n",
		p.Key, action, p.Priority, p.Mark.Value, p.Mark.Mask, p.IfID, added(p.Added), p.Lifetime.HardAdd, kernel.Note(p.User, p.Lifetime))
	for _, t := range p.Templates {
		text += fmt.Sprintf("\tthrough %v to %v, protocol %d, mode %d, reqid %d, spi %x\n", t.Src, t.Dst, t.Proto, t.Mode, t.Reqid, t.SPI)
	}
	return text
}

func describeSA(sa xfrm.SA) string {
	return fmt.Sprintf("%v from %v: mode %d, reqid %d, UDP ports %d to %d, %d packets, %d bytes, added %s, time limit %d%s\n",
		sa.SAID, sa.Src, sa.Mode, sa.Reqid, sa.SrcPort, sa.DstPort, sa.Packets, sa.Bytes, added(sa.Added), sa.Lifetime.HardAdd, kernel.Note(0, sa.Lifetime))
}
