{{- /* Files are never empty: a reload takes an empty file for a write that was cut short, and removes no connection. */ -}}
{{- $setup := "# No setup in the chart's values.\n" }}
{{- with .Values.setup }}
{{- $setup = "config setup\n" }}
{{- range splitList "\n" . }}
{{- with trim . }}
{{- $setup = printf "%s\t%s\n" $setup . }}
{{- end }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "pluto-supervisor.metadata" (list . "config" dict) | nindent 2 }}
data:
  values-setup.conf: {{ b64enc $setup | quote }}
  {{- range $file, $text := dict "values.conf" .Values.connections "values.secrets" .Values.secrets }}
  {{- if not (trim ($text | default "")) }}
  {{- $text = "# Nothing in the chart's values." }}
  {{- end }}
  {{ $file }}: {{ printf "%s\n" (trimSuffix "\n" $text) | b64enc | quote }}
  {{- end }}
  {{- with .Values.certificate.ca }}
  ca.crt: {{ b64enc . | quote }}
  {{- end }}
