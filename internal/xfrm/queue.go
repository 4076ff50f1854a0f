package xfrm

import (
	"os"
	"strings"
)

// larvalDrop is the namespace's switch for an outbound packet whose policy has no SA. By default the kernel drops it.
// Otherwise it queues about 100 for each policy, and tries them again after 100 ms, or as soon as the policy is put again.
const larvalDrop = "/proc/sys/net/core/xfrm_larval_drop"

// DropsWithoutSA reports whether the kernel is known to drop such packets.
func (*Kernel) DropsWithoutSA() bool {
	value, err := os.ReadFile(larvalDrop)
	return err == nil && strings.TrimSpace(string(value)) != "0"
}

// SetDropsWithoutSA has the kernel drop such packets, or else queue them. Most containers may not say.
func (*Kernel) SetDropsWithoutSA(drop bool) error {
	value := "0"
	if drop {
		value = "1"
	}
	return os.WriteFile(larvalDrop, []byte(value), 0)
}
