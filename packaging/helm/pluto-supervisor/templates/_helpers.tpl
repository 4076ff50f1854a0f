{{/* What the objects' names begin with. */}}
{{- define "pluto-supervisor.fullname" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{/* The selector of a DaemonSet. It takes a list of the top context and the component. */}}
{{- define "pluto-supervisor.selector" -}}
app.kubernetes.io/name: pluto-supervisor
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* An object's name, namespace and labels. It takes a list of the top context, the component, and the user's labels. */}}
{{- define "pluto-supervisor.metadata" -}}
{{- $top := index . 0 -}}
{{- $own := include "pluto-supervisor.selector" (list $top (index . 1)) | fromYaml -}}
{{- $chart := printf "%s-%s" $top.Chart.Name $top.Chart.Version | replace "+" "_" | trunc 63 -}}
{{- $usual := dict "app.kubernetes.io/managed-by" $top.Release.Service "app.kubernetes.io/version" $top.Chart.AppVersion "helm.sh/chart" $chart -}}
name: {{ printf "%s-%s" (include "pluto-supervisor.fullname" $top) (index . 1) | quote }}
namespace: {{ $top.Release.Namespace | quote }}
labels:
  {{- merge $own $usual (index . 2 | default dict) ($top.Values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* A pod's metadata, with the same list as the selector. It has no checksum of the config, since a change is reloaded in place. */}}
{{- define "pluto-supervisor.podMetadata" -}}
{{- $values := (first .).Values -}}
labels:
  {{- merge (include "pluto-supervisor.selector" . | fromYaml) ($values.podLabels | default dict) ($values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What both pods have in common. They must be on the same nodes, or one would outstay the other. */}}
{{- define "pluto-supervisor.podSpec" -}}
hostNetwork: true
automountServiceAccountToken: false
{{- range $key := list "nodeSelector" "affinity" "tolerations" "imagePullSecrets" "priorityClassName" "dnsPolicy" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with .Values.podSecurityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "pluto-supervisor.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "pluto-supervisor.runVolume" -}}
name: run
hostPath: {path: {{ toJson .Values.runDirectory }}, type: DirectoryOrCreate}
{{- end }}

{{- define "pluto-supervisor.stateVolume" -}}
name: pluto-state
hostPath: {path: {{ toJson .Values.stateDirectory }}, type: DirectoryOrCreate}
{{- end }}

{{/* An older image, which a rollback may bring, would refuse the flag, and ignores the variable. */}}
{{- define "pluto-supervisor.stateVariable" -}}
{name: PLUTO_SUPERVISOR_STATE_DIR, value: /var/lib/pluto-supervisor}
{{- end }}
