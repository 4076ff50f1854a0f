package supervisor

import (
	"testing"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
)

func TestClientsNeverGetTheSupervisorsOwnDescriptors(t *testing.T) {
	for limit := 48; limit <= 4096; limit++ {
		if shares := shareDescriptors(limit); shares.gate < 4 || shares.http < 1 || shares.gate+2*shares.http > limit-ownDescriptors {
			t.Fatalf("of %d, clients get %+v", limit, shares)
		}
	}
	if shares := shareDescriptors(4096); shares.gate < gate.Descriptors || shares.http != health.MaxConnections {
		t.Errorf("the limit that doctor asks for gives only %+v", shares)
	}
}
