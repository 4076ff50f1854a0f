package libreswan

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
)

// DefaultConfig is the file that Libreswan's own unit gives pluto.
const DefaultConfig = "/etc/ipsec.conf"

// Args are the arguments of pluto, whack or addconn, without the program's name.
// They are only looked into: the program itself judges them.
type Args []string

// An Option is a long option. These programs take any abbreviation that is unambiguous; Shortest is that one's length.
type Option struct {
	Name     string
	Shortest int
}

// The options that matter to the supervisor.
var (
	OptConfig      = Option{"config", 4}
	OptRundir      = Option{"rundir", 2}
	OptCtlSocket   = Option{"ctlsocket", 4}
	OptXauthPass   = Option{"xauthpass", 6}
	OptAddressPool = Option{"addresspool", 8}
	OptNoFork      = Option{"nofork", 3}
	OptStderrLog   = Option{"stderrlog", 3}
	OptHelp        = Option{"help", 1}
	OptVersion     = Option{"version", 3}
	OptSelftest    = Option{"selftest", 3}

	optLogFile = Option{"logfile", 4}
	optNSSDir  = Option{"nssdir", 2}
	optSecrets = Option{"secretsfile", 4}
	optDumpDir = Option{"dumpdir", 2}
	optCoreDir = Option{"coredir", 3}
)

// match reports whether arg is the option, and gives the value after its "=".
func (o Option) match(arg string) (value string, inline, ok bool) {
	name, isLong := strings.CutPrefix(arg, "--")
	name, value, inline = strings.Cut(name, "=")
	return value, inline, isLong && len(name) >= o.Shortest && strings.HasPrefix(o.Name, name)
}

// find returns the position and value of the option's last use, or -1.
func (a Args) find(o Option) (int, string) {
	for i, arg := range slices.Backward(a) {
		if value, inline, ok := o.match(arg); ok {
			if !inline && i+1 < len(a) {
				value = a[i+1]
			}
			return i, value
		}
	}
	return -1, ""
}

// Has reports whether the option is there.
func (a Args) Has(o Option) bool {
	i, _ := a.find(o)
	return i >= 0
}

// Value is the option's last value, or fallback.
func (a Args) Value(o Option, fallback string) string {
	if i, value := a.find(o); i >= 0 {
		return value
	}
	return fallback
}

// Without removes every use of options that take a value.
func (a Args) Without(options ...Option) Args {
	var rest Args
	for i := 0; i < len(a); i++ {
		at := slices.IndexFunc(options, func(o Option) bool { return a[i : i+1].Has(o) })
		if at < 0 {
			rest = append(rest, a[i])
		} else if _, inline, _ := options[at].match(a[i]); !inline {
			i++
		}
	}
	return rest
}

// With gives the option's last use another value. Its place stays, since that decides whether it overrides "config setup".
func (a Args) With(o Option, value string) Args {
	at, _ := a.find(o)
	if at < 0 {
		return a
	}
	after := at + 1
	if _, inline, _ := o.match(a[at]); !inline {
		after = min(after+1, len(a))
	}
	return slices.Concat(a[:at], Args{"--" + o.Name, value}, a[after:])
}

// ConfigPath is the absolute path of the config that a pluto with these arguments loads.
func (a Args) ConfigPath() string {
	path, _ := filepath.Abs(a.Value(OptConfig, DefaultConfig)) // without a working directory, no such file can be read either
	return path
}

// Renamed returns whack's arguments with the options that changed between Libreswan 4 and 5 spelt the other way.
func (a Args) Renamed() Args {
	other := map[string]string{"--forceencaps": "--encapsulation=yes", "--encapsulation=yes": "--forceencaps"}
	renamed := slices.Clone(a)
	for i, arg := range renamed {
		renamed[i] = cmp.Or(other[arg], arg)
	}
	return renamed
}

// ForChild is Install.PlutoArgs for Libreswan.
func (a Args) ForChild(private string, setup Setup) Args {
	args := append(a.Without(OptRundir), "--rundir", private, "--nofork")
	if setup.LogFile == "" {
		args = append(args, "--stderrlog", "--log-no-time")
	}
	return args
}
