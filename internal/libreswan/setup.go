package libreswan

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"pluto-supervisor/internal/rundir"
)

// Setup is what pluto's arguments and the config's "config setup" section come to.
type Setup struct {
	Config, Secrets, NSSDir, LogFile string
	// Policies is the directory with the files of policy groups.
	Policies string
	// DumpsCore is set if the user has named a directory for core files.
	DumpsCore  bool
	NFLog      bool
	NoHelpers  bool
	NoAuditLog bool
	// Debugs is set if pluto logs debugging lines from its start.
	Debugs bool

	acquireSeconds string
}

// ReadSetup works out the settings that pluto will run with. After an error they are those of its arguments alone.
// The file is read in place of the one that they name.
func (in Install) ReadSetup(ctx context.Context, args Args, file string) (Setup, error) {
	printed, err := in.printSetup(ctx, file)
	return ParseSetup(args, printed), err
}

// setupKeys are the settings that ParseSetup looks at, for a pluto whose addconn can be asked for one at a time.
var setupKeys = []string{"secretsfile", "nssdir", "ipsecdir", "logfile", "dumpdir", "nflog-all", "audit-log", "plutodebug"}

// printSetup asks for one setting at a time where it can, since 5.4's addconn aborts when it is asked for all.
func (in Install) printSetup(ctx context.Context, config string) (string, error) {
	var printed strings.Builder
	for i, key := range setupKeys {
		value, err := in.Reaper.Output(ctx, in.Addconn, "--config", config, "--configsetup="+key)
		if err != nil && i == 0 {
			return in.Reaper.Output(ctx, in.Addconn, "--config", config, "--configsetup")
		}
		if err != nil {
			return "", err
		}
		printed.WriteString(key + "=" + strings.TrimSpace(value) + "\n")
	}
	return printed.String(), nil
}

// ParseSetup combines pluto's arguments with what `addconn --configsetup` printed, which may be nothing.
func ParseSetup(args Args, printed string) Setup {
	section := map[string]string{}
	for line := range strings.Lines(printed) {
		if key, value, ok := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "export "), "="); ok {
			section[strings.ReplaceAll(key, "-", "_")] = strings.Trim(value, "'")
		}
	}
	if _, whole := section["configfile"]; whole {
		section["nhelpers"] = cmp.Or(section["nhelpers"], "0") // addconn leaves out a zero, and the default is -1
	}
	// Pluto reads the section when it meets --config, so the later of the two wins.
	configAt, _ := args.find(OptConfig)
	setting := func(o Option, key string) string {
		at, value := args.find(o)
		if configAt > at {
			return cmp.Or(section[key], value)
		}
		return value
	}
	return Setup{
		Config:         args.ConfigPath(),
		Secrets:        cmp.Or(setting(optSecrets, "secretsfile"), section["secretsfile"], "/etc/ipsec.secrets"),
		NSSDir:         cmp.Or(setting(optNSSDir, "nssdir"), section["nssdir"], "/var/lib/ipsec/nss"),
		Policies:       cmp.Or(setting(Option{"ipsecdir", 6}, "ipsecdir"), section["ipsecdir"], "/etc/ipsec.d") + "/policies",
		LogFile:        setting(optLogFile, "logfile"),
		DumpsCore:      args.Has(optCoreDir) || cmp.Or(setting(optDumpDir, "dumpdir"), rundir.Default) != rundir.Default,
		NFLog:          cmp.Or(section["nflog_all"], "0") != "0",
		NoHelpers:      setting(Option{"nhelpers", 2}, "nhelpers") == "0",
		NoAuditLog:     section["audit_log"] == "no",
		Debugs:         asksForDebugging(args) || !slices.Contains([]string{"", "none", "0"}, section["plutodebug"]),
		acquireSeconds: section["xfrmlifetime"],
	}
}

func asksForDebugging(args Args) bool {
	return slices.ContainsFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "--debug") && arg != "--debug-none" })
}
