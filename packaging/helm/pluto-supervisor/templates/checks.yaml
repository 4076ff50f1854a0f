{{- /* Mistakes that the schema can't put into words. */ -}}
{{- if not (or .Values.nodeSelector (.Values.affinity).nodeAffinity) }}
{{- fail "choose the gateway's nodes with nodeSelector or affinity, such as --set-string nodeSelector.ipsec=gateway" }}
{{- end }}
{{- if and .Values.certificate.ca (not .Values.certificate.existingSecret) }}
{{- fail "certificate.ca needs certificate.existingSecret, which has the gateway's own certificate" }}
{{- end }}
{{- if and (or .Values.metrics.podMonitor.enabled .Values.metrics.rules.enabled) (not .Values.metrics.enabled) }}
{{- fail "metrics.podMonitor and metrics.rules need metrics.enabled=true" }}
{{- end }}
{{- if and .Values.metrics.podMonitor.enabled (regexMatch `^(127\.|::1$)` (.Values.metrics.address | default "")) }}
{{- fail "metrics.podMonitor scrapes the node's address, so metrics.address can't be a loopback address" }}
{{- end }}
{{- if regexMatch `(?m)^\s*(config\s+setup|conn\s)` (.Values.setup | default "") }}
{{- fail "setup takes only the lines of config setup: leave out its heading, and put conn sections in connections" }}
{{- end }}
{{- if has (printf "%s-config" (include "pluto-supervisor.fullname" .)) (list .Values.existingSecret .Values.certificate.existingSecret) }}
{{- fail (printf "the chart's own Secret is named %s-config: give yours another name" (include "pluto-supervisor.fullname" .)) }}
{{- end }}
{{- range $key := list "connections" "secrets" }}
{{- $text := index $.Values $key }}
{{- if and (kindIs "string" $text) (not (trim $text)) }}
{{- fail (printf "%s is empty, as after a write that was cut short: if that is meant, set it to null or to a comment" $key) }}
{{- end }}
{{- end }}
