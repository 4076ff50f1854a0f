//go:build deploy

package test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

func init() {
	artifacts = append(artifacts, artifact{neededBy: []string{"TestDeployDashboardAndAlerts"}, build: unpackPrometheus})
}

// unpackPrometheus takes the program out of Debian's package, which would start a server on this machine if it were installed.
func unpackPrometheus(_, files string) error {
	const script = `work=$(mktemp -d); trap 'rm -rf "$work"' EXIT; cd "$work"
		apt-get -qq download prometheus
		dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x ./usr/bin/prometheus
		mv usr/bin/prometheus "$1"`
	cmd := exec.Command("sh", "-ec", script, "sh", files)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

type dashboard struct {
	Panels []struct {
		Title   string
		Targets []struct{ Expr string }
	}
	Templating struct {
		List []struct{ Type, Query string }
	}
}

// queries gives the dashboard's, as Grafana would send them with all gateways and connections chosen.
func (d dashboard) queries() map[string]string {
	fill := strings.NewReplacer("$gateway", ".*", "$connection", ".*", "$__rate_interval", "10m", "$__range", "1h").Replace
	all := map[string]string{}
	for _, panel := range d.Panels {
		for i, target := range panel.Targets {
			all[fmt.Sprint(panel.Title, " ", i)] = fill(target.Expr)
		}
	}
	for _, variable := range d.Templating.List {
		if m := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).FindStringSubmatch(variable.Query); m != nil {
			all[variable.Query] = fill(fmt.Sprintf(`count by (%s) (%s)`, m[2], m[1]))
		}
	}
	return all
}

const prometheusAddress = "127.0.0.1:9090"

// ask fails unless Prometheus has a series for the query.
func (g *gateway) ask(query string) error {
	g.t.Helper()
	code, body := g.request(prometheusAddress, http.MethodGet, "/api/v1/query?query="+url.QueryEscape(query))
	if code != http.StatusOK || !strings.Contains(body, `"value"`) || strings.Contains(body, `"NaN"`) {
		return fmt.Errorf("%s gives %d: %.300s", query, code, body)
	}
	return nil
}

// The gateway has all the troubles that the panels are for, so each query must find something.
func TestDeployDashboardAndAlerts(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Debian5)
	wrongKey(p)
	p.configure("start", p.subnets(0)...)
	p.a.Write(configPath, p.a.Read(configPath)+p.section("open", p.subnets(1, "auto=route", "esp=nonsense")...))
	p.start("--listen", "127.0.0.1:9642")
	p.a.awaitReason("c", whack.Authentication)

	p.a.Write("/run/prometheus.yml", `global: {scrape_interval: 2s, evaluation_interval: 5s}
rule_files: [`+lab.Files+`/packaging/prometheus/alerts.yml]
scrape_configs: [{job_name: gateways, static_configs: [{targets: ["127.0.0.1:9642"]}]}]
`)
	server := p.a.Start(lab.Files+"/prometheus", "--config.file=/run/prometheus.yml", "--storage.tsdb.path=/run/tsdb", "--web.listen-address="+prometheusAddress)
	p.a.awaitLog(server, "ready to receive web requests")
	lab.Eventually(t, func() error { return p.a.ask("pluto_supervisor_live") })
	p.a.crash()
	p.a.Write(configPath, p.a.Read(configPath)+p.apart("pending", 2))

	var d dashboard
	lab.Must(t, json.Unmarshal([]byte(p.a.Read(lab.Files+"/packaging/grafana/dashboard.json")), &d))
	queries := d.queries()
	if len(queries) <= len(d.Panels) || len(d.Panels) == 0 || p.a.ask("pluto_supervisor_no_such_metric") == nil {
		t.Fatalf("the check can't fail: it has %d queries of %d panels", len(queries), len(d.Panels))
	}
	for title, query := range queries {
		t.Log(title)
		lab.Eventually(t, func() error { return p.a.ask(query) })
	}
	for _, alert := range []string{
		`alertname="PlutoTrafficInTheClear", connection="open", reason="rejected_at_load"`,
		`alertname="PlutoTunnelDown", connection="c", reason="authentication"`,
	} {
		lab.Within(t, 3*time.Minute, func() error { return p.a.ask(`ALERTS{alertstate="firing", ` + alert + `}`) })
	}
}
