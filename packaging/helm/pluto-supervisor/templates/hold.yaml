apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "pluto-supervisor.metadata" (list . "hold" dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "pluto-supervisor.selector" (list . "hold") | nindent 6 }}
  # The new one holds the ports before the old one lets go. That a successor comes is also how hold tells a rollout from the end.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 5
  template:
    metadata:
      {{- include "pluto-supervisor.podMetadata" (list . "hold") | nindent 6 }}
    spec:
      {{- include "pluto-supervisor.podSpec" . | nindent 6 }}
      # It may wait that long for the gateway to go, and as long again for it to return.
      terminationGracePeriodSeconds: {{ add (mul 2 .Values.hold.cleanupAfterSeconds) 60 }}
      containers:
        - name: hold
          {{- include "pluto-supervisor.image" . | nindent 10 }}
          args:
            - hold
            - --keep-for={{ .Values.keepFor }}
            - --cleanup-after={{ int .Values.hold.cleanupAfterSeconds }}s
          {{- if .Values.stateDirectory }}
          env:
            - {{ include "pluto-supervisor.stateVariable" . }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            readOnlyRootFilesystem: true
          {{- with .Values.hold.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: run, mountPath: /run/pluto}
            {{- if .Values.stateDirectory }}
            - {name: pluto-state, mountPath: /var/lib/pluto-supervisor}
            {{- end }}
      volumes:
        - {{- include "pluto-supervisor.runVolume" . | nindent 10 }}
        {{- if .Values.stateDirectory }}
        - {{- include "pluto-supervisor.stateVolume" . | nindent 10 }}
        {{- end }}
