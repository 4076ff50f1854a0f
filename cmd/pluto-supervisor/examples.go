package main

import "strings"

// Kong shows what a verb's Help returns below its summary, and the reference and the man page have the same.

// examples indents the lines, which keeps kong from wrapping them.
func examples(lines ...string) string {
	return "Examples:\n\n  " + name + " " + strings.Join(lines, "\n  "+name+" ")
}

func (*runCommand) Help() string {
	return examples("run", "run --watch-config --listen 127.0.0.1:9642 -- --config /srv/ipsec.conf")
}

func (*statusCommand) Help() string { return examples("status", "status paris", "status --json") }
func (*probeCommand) Help() string  { return examples("probe ready", "probe converged --wait 1m") }
func (*reloadCommand) Help() string {
	return examples("reload --dry-run", "reload", "reload --wait 30s --revert")
}
func (*checkCommand) Help() string {
	return examples("check", "check /tmp/new.conf --as /etc/ipsec.d/paris.conf", "check --json -- --config /srv/ipsec.conf")
}
func (*historyCommand) Help() string { return examples("history", "history lyon --since 12h") }
func (*suspendCommand) Help() string { return examples("suspend lyon") }
func (*resumeCommand) Help() string  { return examples("resume lyon") }
func (*renewCommand) Help() string   { return examples("renew lyon", "renew lyon --wait 2m") }
func (*openCommand) Help() string    { return examples("open berlin") }
func (*restartCommand) Help() string { return examples("restart") }
func (*holdCommand) Help() string    { return examples("hold --keep-for 1h") }
func (*cleanupCommand) Help() string { return examples("cleanup --dry-run", "cleanup") }
func (*doctorCommand) Help() string  { return examples("doctor", "doctor -- --config /srv/ipsec.conf") }
func (*reportCommand) Help() string  { return examples("report", "report --output - >report.tar.gz") }
func (versionCommand) Help() string  { return examples("version") }
