package tools

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// The lab has no systemd as old as RHEL 8's. That release knows all of these; a directive that it doesn't know would be ignored there.
var directivesOfSystemd239 = strings.Fields(`After Before CapabilityBoundingSet DefaultDependencies Description Documentation Environment
	EnvironmentFile ExecStart ExecStartPre ExecReload ExecStop ExecStopPost FileDescriptorStoreMax KillMode NotifyAccess PartOf RemainAfterExit
	Restart RestartPreventExitStatus StartLimitIntervalSec StateDirectory StateDirectoryMode TimeoutStartSec Type UnsetEnvironment Wants WatchdogSec`)

func TestUnitsNeedNothingNewerThanSystemd239(t *testing.T) {
	files, _ := filepath.Glob("../systemd/*")
	if len(files) == 0 {
		t.Fatal("there are no units")
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for line := range strings.Lines(string(text)) {
			directive, _, isSetting := strings.Cut(line, "=")
			if isSetting && !strings.HasPrefix(line, "#") && !slices.Contains(directivesOfSystemd239, directive) {
				t.Errorf("%s has %s", file, directive)
			}
		}
	}
}

// make install takes all that the directory has, but the packages need each by name.
func TestThePackagesHaveEveryUnit(t *testing.T) {
	files, _ := filepath.Glob("../systemd/*")
	for _, file := range files {
		if !strings.Contains(text(t, "../nfpm.yaml"), "src: packaging/systemd/"+filepath.Base(file)+",") {
			t.Errorf("nfpm.yaml lacks %s", file)
		}
	}
}
