{{- with .Values.metrics.rules }}
{{- if .enabled }}
{{- $groups := ($.Files.Get "files/alerts.yml" | fromYaml).groups }}
{{- if not $groups }}
{{- fail "files/alerts.yml has no rules: it is a link to packaging/prometheus/alerts.yml, so copy the chart with helm package or cp -L" }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "pluto-supervisor.metadata" (list $ "rules" .labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
