{{- with .Values.metrics.rules }}
{{- if .enabled }}
{{- $groups := ($.Files.Get "files/alerts.yml" | fromYaml).groups }}
{{- if not $groups }}
{{- fail "files/alerts.yml has no rules: it is a link to packaging/prometheus/alerts.yml, so copy the chart with helm package or cp -L" }}
{{- end }}
{{- $group := first $groups }}
{{- $disabled := .disabled | default list }}
{{- $overrides := .overrides | default dict }}
{{- $known := list }}
{{- $rules := list }}
{{- range $group.rules }}
{{- $known = append $known .alert }}
{{- if not (has .alert $disabled) }}
{{- $rules = append $rules (mergeOverwrite . (get $overrides .alert | default dict)) }}
{{- end }}
{{- end }}
{{- range concat $disabled (keys $overrides) }}
{{- if not (has . $known) }}
{{- fail (printf "metrics.rules names the alert %s, and there are only %s" . (join ", " $known)) }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $rules -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "pluto-supervisor.metadata" (list $ "rules" .labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
