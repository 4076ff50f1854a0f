package intent

import (
	"os"
	"testing"
)

func TestZZ(t *testing.T) { os.WriteFile("testdata/config-1", encodeApplied(sampleConfig()), 0o644) }
