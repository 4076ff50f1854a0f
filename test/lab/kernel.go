package lab

import (
	"regexp"
	"slices"
	"strings"
)

// Kernel is a host's IPsec state as ip(8) prints it, one line for each object:
// a meter that shares no code with the supervisor.
type Kernel struct {
	SAs, Policies []string
}

var (
	spiPattern = regexp.MustCompile(`spi (0x[0-9a-f]+)`)
	keyPattern = regexp.MustCompile(`(?:aead|enc|auth-trunc) \S+ 0x([0-9a-f]{16,})`)
)

// Kernel reads the host's SAs and policies, less larval SAs, sockets' policies and pluto's holes for neighbour discovery.
func (h *Host) Kernel() Kernel {
	h.t.Helper()
	var k Kernel
	for line := range strings.Lines(h.Run("ip", "-oneline", "xfrm", "state")) {
		if keyPattern.MatchString(line) || strings.Contains(line, "proto comp") {
			k.SAs = append(k.SAs, tidy(line))
		}
	}
	for line := range strings.Lines(h.Run("ip", "-oneline", "xfrm", "policy", "list", "nosock")) {
		if !strings.Contains(line, "ipv6-icmp") {
			k.Policies = append(k.Policies, tidy(line))
		}
	}
	return k
}

func tidy(line string) string {
	return strings.Join(strings.Fields(strings.ReplaceAll(line, `\`, " ")), " ")
}

// SPIs lists the SAs' SPIs.
func (k Kernel) SPIs() []string { return captures(spiPattern, k.SAs) }

// Keys lists the SAs' keys, in hex.
func (k Kernel) Keys() []string { return captures(keyPattern, k.SAs) }

func captures(pattern *regexp.Regexp, lines []string) []string {
	var found []string
	for _, match := range pattern.FindAllStringSubmatch(strings.Join(lines, "\n"), -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return found
}

// Matching keeps the SAs and policies whose line contains text.
func (k Kernel) Matching(text string) Kernel {
	keep := func(lines []string) []string {
		return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return !strings.Contains(line, text) })
	}
	return Kernel{keep(k.SAs), keep(k.Policies)}
}

// Empty reports whether there is no SA and no policy.
func (k Kernel) Empty() bool { return len(k.SAs)+len(k.Policies) == 0 }

func (k Kernel) String() string { return strings.Join(slices.Concat(k.SAs, k.Policies), "\n") }
