package test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// reading is what pluto has made of its files: its connections with all their settings, and its words on the secrets.
func (g *gateway) reading() []string {
	g.t.Helper()
	connections := slices.DeleteFunc(strings.Split(g.whack("--status"), "\n"), func(line string) bool { return !strings.Contains(line, `"`) })
	return append(connections, g.tryWhack("--rereadsecrets").Output)
}

// compareWithStock starts the stock pluto and then the supervisor on the same files, and reports whether Libreswan accepts them.
func (g *gateway) compareWithStock(config, secrets string) (accepted bool) {
	g.t.Helper()
	g.Write("/etc/ipsec.conf", config)
	g.Write("/etc/ipsec.secrets", secrets)
	defer func() {
		g.daemon.Stop(syscall.SIGKILL)
		g.Remove(g.rundir)
	}()
	if check := g.Try(addconnPath, "--config", "/etc/ipsec.conf", "--checkconfig"); check.Code != 0 {
		g.launch()
		wantText(g.t, g.awaitStatus("an error", func(s status.Status) bool { return s.Pluto.Error != "" }).Pluto.Error, status.Text(strings.TrimSpace(check.Output)))
		return false
	}
	g.stock()
	lab.Eventually(g.t, func() error {
		if len(g.Pids("addconn")) > 0 {
			return fmt.Errorf("%s: addconn is still loading", g.Name)
		}
		return nil
	})
	want := g.reading()
	g.daemon.Stop(syscall.SIGKILL)
	g.Remove(g.rundir)
	g.supervise()
	if diff := cmp.Diff(want, g.reading()); diff != "" {
		g.t.Errorf("stock (-) and supervised (+) differ over\n%q\n%q\n%s", config, secrets, diff)
	}
	return true
}

func TestFilesMeanWhatTheyMeanToStockLibreswan(t *testing.T) {
	withoutESP(t)
	const ends = "\tleft=192.0.2.1\n\tright=192.0.2.2\n\tauthby=secret\n\tauto=add\n"
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Write("/etc/conf.d/a b.conf", "conn included\n"+ends+"\tleftsubnets={10.1.1.0/24, 10.1.2.0/24}\n")
		outcomes := map[bool]int{}
		for _, files := range []struct{ config, secrets string }{
			{"# caf\xe9\nconn %default\n    ikelifetime=2h\n\nconn base\n" + ends + "\nconn derived # more\n  also=base\n  rightid = \"@odd id\"\n" +
				"conn unloadable\n" + ends + "\tesp=nonsense\ninclude /etc/conf.d/*.conf\ninclude /etc/nothing/*\n", "include /etc/ipsec.secrets.d/*\n: PSK \"unended\n"},
			{strings.ReplaceAll("conn windows\n"+ends, "\n", "\r\n"), strings.ReplaceAll(sharedKey, "\n", "\r\n")},
			{"\ufeffconn marked\n" + ends, sharedKey},
			{"conn typo\n" + ends + "\tlefft=%s \"\xff\n", ""},
			{"", "\ufeff" + strings.TrimSpace(sharedKey)},
		} {
			outcomes[g.compareWithStock(files.config, files.secrets)]++
		}
		if outcomes[true] < 2 || outcomes[false] < 2 {
			t.Errorf("Libreswan accepted %d and rejected %d, which shows too little", outcomes[true], outcomes[false])
		}
	})
}
