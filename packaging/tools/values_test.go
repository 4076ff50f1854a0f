package tools

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

const (
	chart  = "../helm/pluto-supervisor"
	alerts = "../prometheus/alerts.yml"
)

func text(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

// A schema is as much of JSON Schema as names the values.
type schema struct {
	Properties map[string]schema `json:"properties"`
}

func TestEveryValueHasADefaultASchemaAndItsLineInTheManual(t *testing.T) {
	var top schema
	if err := json.Unmarshal([]byte(text(t, chart+"/values.schema.json")), &top); err != nil {
		t.Fatal(err)
	}
	delete(top.Properties, "global")  // which is Helm's
	delete(top.Properties, "enabled") // which is a parent chart's
	manual := text(t, chart+"/README.md")
	var walk func(prefix string, s schema, defaults []byte)
	walk = func(prefix string, s schema, defaults []byte) {
		var values map[string]json.RawMessage
		if err := yaml.Unmarshal(defaults, &values); err != nil {
			t.Fatalf("%s: %v", prefix, err)
		}
		for key := range values {
			if _, known := s.Properties[key]; !known {
				t.Errorf("the schema lacks %s%s", prefix, key)
			}
		}
		for key, property := range s.Properties {
			switch value := values[key]; {
			case value == nil:
				t.Errorf("values.yaml lacks %s%s", prefix, key)
			case property.Properties != nil && string(value) != "{}":
				walk(prefix+key+".", property, value)
			case !strings.Contains(manual, "`"+prefix+key+"`"):
				t.Errorf("the manual lacks %s%s", prefix, key)
			}
		}
	}
	walk("", top, []byte(text(t, chart+"/values.yaml")))
}

func TestTheChartHasTheShippedAlerts(t *testing.T) {
	if text(t, chart+"/files/alerts.yml") != text(t, alerts) {
		t.Errorf("the chart's files/alerts.yml must be a link to %s", alerts)
	}
}
