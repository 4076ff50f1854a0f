package test

import (
	"fmt"
	"testing"

	"pluto-supervisor/test/lab"
)

// The lab tries this on the machine's own kernel, and if it fails there, runs every scenario in the guest, this one too.
// A native scenario that needs more of a kernel adds that here.
func TestHostsHaveWhatNativeScenariosNeed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Shell("ip xfrm policy add src 10.1.0.0/24 dst 10.2.0.0/24 dir out mark 5 if_id 3 action block; ip xfrm policy flush")
		g.Run("nft", "table inet trial { chain in { type filter hook input priority 0; ipsec in reqid 1 log group 50; udp dport 9 counter drop; }; }")
		g.Write(configPath, section("c", "left=192.0.2.1", "right=192.0.2.2", "authby=secret", "auto=route"))
		g.superviseInContainer()
		g.awaitKernel("a trap", func(k lab.Kernel) bool { return !k.Matching("tmpl").Empty() })
		if status := g.status(); len(status.Problems) > 0 { // such as a kernel that refuses the veto's filter
			t.Errorf("have %v", status.Problems)
		}
		g.Shell(fmt.Sprintf("cat /proc/net/xfrm_stat /proc/net/unix /proc/sys/net/core/xfrm_acq_expires /proc/%d/task/%[1]d/children", g.daemon.Pid()))
	})
}
