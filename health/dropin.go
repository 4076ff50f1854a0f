package health

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
)

// This file has what the doctor makes of ipsec.service and its drop-ins.

const (
	dropInName = "0-pluto-supervisor.conf"
	// formerDropInName may live on in a link or a copy that the administrator has made.
	formerDropInName = "pluto-supervisor.conf"
)

// dropIns are the paths of the drop-ins of ipsec.service. Systemd applies the others before or after ours, which is empty if there is none.
type dropIns struct {
	ours          string
	before, after []string
}

// parseDropIns takes the property DropInPaths, which has them in the order in which they apply.
func parseDropIns(property string) (d dropIns) {
	for path := range strings.FieldsSeq(strings.TrimPrefix(property, "DropInPaths=")) {
		switch name := filepath.Base(path); {
		case filepath.Base(filepath.Dir(path)) != "ipsec.service.d": // a distribution's, for all services
		case name == dropInName || name == formerDropInName:
			d = dropIns{ours: path, before: append(d.before, d.after...)}
		default:
			d.after = append(d.after, path)
		}
	}
	return d
}

// checkOrder fails if our drop-in undoes another.
func (d dropIns) checkOrder() (remedy string, err error) {
	if len(d.before) == 0 {
		return "", nil
	}
	rename := fmt.Sprintf("rename %s to %s", d.ours, dropInName)
	if filepath.Base(d.ours) == dropInName {
		rename = "give yours a name that sorts later, such as override.conf"
	}
	return rename + `, and run "systemctl daemon-reload"`, fmt.Errorf("%s applies later than %s, and undoes its commands", d.ours, strings.Join(d.before, ", "))
}

// The package's postinstall script has the same pattern.
var stockCommand = regexp.MustCompile(`_stackmanager|xfrm +(state|policy) +flush|--shutdown`)

// checkCommands takes the unit's Exec properties, and fails if they would end the tunnels.
func checkCommands(properties string, d dropIns) (remedy string, err error) {
	var start string
	for line := range strings.Lines(properties) {
		if strings.HasPrefix(line, "ExecStart=") {
			start += line
		}
	}
	if start == "" || strings.Contains(start, "pluto-supervisor") && !stockCommand.MatchString(properties) {
		return "", nil
	}
	remedy = `install the package, or else its drop-in and then run "systemctl daemon-reload"; if the supervisor is not to run as that unit, mask it`
	if d.ours != "" && len(d.after) > 0 {
		remedy = fmt.Sprintf(`take them out of %s, and run "systemctl daemon-reload"; arguments for pluto go after the "--" of "pluto-supervisor run"`,
			strings.Join(d.after, ", "))
	}
	return remedy, errors.New("ipsec.service has the stock commands, which flush XFRM when it starts or stops")
}
