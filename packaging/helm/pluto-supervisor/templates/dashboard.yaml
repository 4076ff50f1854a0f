{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
{{- $json := $.Files.Get "files/dashboard.json" }}
{{- if not (hasPrefix "{" $json) }}
{{- fail "files/dashboard.json is no dashboard: it is a link to packaging/grafana/dashboard.json, so copy the chart with helm package or cp -L" }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pluto-supervisor.metadata" (list $ "dashboard" .labels) | nindent 2 }}
data:
  pluto-supervisor.json: {{ toJson $json }}
{{- end }}
{{- end }}
