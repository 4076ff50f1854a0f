package whack

import (
	"net/netip"
	"strings"
)

// remoteName finds the name that stands behind the peer's address, as in "192.0.2.2<branch.example.test>", in a topology without its IDs.
func remoteName(topology string) string {
	topology, _, _ = strings.Cut(topology, "; ")
	_, remote, _ := strings.Cut(topology, "...")
	name := strings.Trim(hostNamePattern.FindString(remote), "<>")
	if !IsHostName(name) { // some versions repeat there whatever the config has
		return ""
	}
	return name
}

// IsHostName tells a name from an address, and from a word such as %defaultroute.
func IsHostName(host string) bool {
	_, err := netip.ParseAddr(host)
	return err != nil && host != "" && !strings.HasPrefix(host, "%")
}
