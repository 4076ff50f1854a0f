package health

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestTheShippedDropInSortsBeforeTheAdministrators(t *testing.T) {
	shipped, _ := filepath.Glob("../packaging/systemd/*.conf")
	if len(shipped) != 1 || filepath.Base(shipped[0]) != dropInName {
		t.Fatalf("the drop-ins are %q; want %s", shipped, dropInName)
	}
	for _, name := range []string{"override.conf", "local.conf", "00-a.conf", "1-a.conf", "10-limits.conf", "50-CPUQuota.conf", "Ansible.conf"} {
		if name < dropInName {
			t.Errorf("%s is undone by %s", name, dropInName)
		}
	}
}

func TestTheDoctorFindsADropInThatOursUndoes(t *testing.T) {
	const dir = " /etc/systemd/system/ipsec.service.d/"
	for paths, want := range map[string]string{
		"":                                       "",
		dir + "override.conf":                    "",
		dir + formerDropInName:                   "",
		dir + dropInName + dir + "override.conf": "",
		"/usr/lib/systemd/system/service.d/10-abort.conf" + dir + formerDropInName: "",
		dir + "override.conf" + dir + formerDropInName:                             "rename" + dir + formerDropInName + " to " + dropInName,
		dir + dropInName + dir + "override.conf" + dir + formerDropInName:          "rename" + dir + formerDropInName,
		dir + "0-a.conf" + dir + dropInName:                                        "give yours a name that sorts later",
	} {
		remedy, err := parseDropIns("DropInPaths=" + paths + "\n").checkOrder()
		if (err == nil) != (want == "") || !strings.HasPrefix(remedy, want) {
			t.Errorf("%s gives %v and %q; want %q", paths, err, remedy, want)
		}
	}
}

func TestTheDoctorFindsTheStockCommands(t *testing.T) {
	const ours, override = "ExecStart={ path=/usr/bin/pluto-supervisor }\n", "/etc/systemd/system/ipsec.service.d/override.conf"
	for properties, flushes := range map[string]bool{
		"": false,
		ours + "ExecStopPost={ argv[]=nft flush table inet vpn }\n":          false,
		ours + "ExecStopPost={ argv[]=/sbin/ip xfrm state flush }\n":         true,
		ours + "ExecStop={ argv[]=whack --shutdown }\n":                      true,
		"ExecStart={ path=pluto }\nExecStartPre={ path=pluto-supervisor }\n": true,
	} {
		remedy, err := checkCommands(properties, dropIns{ours: dropInName, after: []string{override}})
		if (err != nil) != flushes || strings.Contains(remedy, override) != flushes {
			t.Errorf("%q gives %v and %q", properties, err, remedy)
		}
	}
}
