package supervisor

import "pluto-supervisor/health"

// ownDescriptors is what the supervisor needs to probe pluto and to start the next one, whatever its clients do.
const ownDescriptors = 40

// descriptorShares says how many descriptors the gate's clients may take, and how many those of each HTTP listener.
type descriptorShares struct {
	gate, http int
}

// shareDescriptors divides the limit, so that no crowd of clients can take what another kind of client or the supervisor needs.
func shareDescriptors(limit int) descriptorShares {
	const listeners = 2
	spare := limit - ownDescriptors
	http := min(health.MaxConnections, max(1, spare/8))
	return descriptorShares{gate: spare - listeners*http, http: http}
}
