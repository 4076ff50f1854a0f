{{- $config := printf "%s-config" (include "pluto-supervisor.fullname" .) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "pluto-supervisor.metadata" (list . "gateway" dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "pluto-supervisor.selector" (list . "gateway") | nindent 6 }}
  # A node has room for one pluto, so the old pod ends first. Its SAs carry the traffic meanwhile.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson .Values.rollout.maxUnavailable }}}
  minReadySeconds: {{ int .Values.rollout.minReadySeconds }}
  template:
    metadata:
      {{- include "pluto-supervisor.podMetadata" (list . "gateway") | nindent 6 }}
    spec:
      {{- include "pluto-supervisor.podSpec" . | nindent 6 }}
      {{- if or .Values.stateDirectory .Values.initContainers }}
      initContainers:
      {{- end }}
      {{- if .Values.stateDirectory }}
        # After a reboot, this closes the tunnels' traffic even if the gateway then can't start. Nor may its own failure keep that from starting.
        - name: guard
          {{- include "pluto-supervisor.image" . | nindent 10 }}
          command: [sh, -c, pluto-supervisor guard || true]
          env:
            - {{ include "pluto-supervisor.stateVariable" . }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            readOnlyRootFilesystem: true
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: run, mountPath: /run/pluto, readOnly: true}
            - {name: pluto-state, mountPath: /var/lib/pluto-supervisor, readOnly: true}
      {{- end }}
      {{- with .Values.initContainers }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: pluto
          {{- include "pluto-supervisor.image" . | nindent 10 }}
          args:
            - run
            {{- if .Values.watchConfig }}
            - --watch-config
            {{- end }}
            - --keep-for={{ .Values.keepFor }}
            {{- if .Values.certificate.existingSecret }}
            - --cert-dir=/etc/pluto-supervisor/certificate
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - {{ printf "--listen=[%s]:%d" (.Values.metrics.address | default "$(NODE_IP)") (int .Values.metrics.port) | quote }}
            {{- end }}
            {{- /* The kubelet would expand $(NAME), and takes $$ for a dollar. */}}
            {{- range .Values.extraArgs }}
            - {{ replace "$" "$$" . | toJson }}
            {{- end }}
          {{- if or .Values.stateDirectory .Values.metrics.enabled .Values.extraEnv }}
          env:
          {{- end }}
          {{- if .Values.stateDirectory }}
            - {{ include "pluto-supervisor.stateVariable" . }}
          {{- end }}
          {{- if .Values.metrics.enabled }}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          {{- end }}
          {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
          {{- end }}
          # By these the scheduler keeps a second gateway off the node.
          ports:
            - {name: ike, containerPort: 500, hostPort: 500, protocol: UDP}
            - {name: nat-t, containerPort: 4500, hostPort: 4500, protocol: UDP}
            {{- if .Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}, hostPort: {{ int .Values.metrics.port }}, protocol: TCP}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: {{ concat (list "NET_ADMIN" "NET_BIND_SERVICE" "NET_RAW" "AUDIT_WRITE") (.Values.extraCapabilities | default list) | uniq | toJson }}
          startupProbe:
            exec: {command: [pluto-supervisor, probe, live]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: {command: [pluto-supervisor, probe, live]}
            timeoutSeconds: 5
          readinessProbe:
            exec: {command: [pluto-supervisor, probe, {{ .Values.rollout.readyWhen }}]}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: run, mountPath: /run/pluto}
            - {name: config, mountPath: /etc/ipsec.d, readOnly: true}
            {{- if .Values.certificate.existingSecret }}
            - {name: certificate, mountPath: /etc/pluto-supervisor/certificate, readOnly: true}
            {{- end }}
            {{- if .Values.stateDirectory }}
            - {name: pluto-state, mountPath: /var/lib/pluto-supervisor}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {{- include "pluto-supervisor.runVolume" . | nindent 10 }}
        - name: config
          projected:
            defaultMode: 256 # 0400
            sources:
              - secret:
                  name: {{ quote $config }}
                  items:
                    - {key: values-setup.conf, path: values-setup.conf}
                    - {key: values.conf, path: values.conf}
                    - {key: values.secrets, path: values.secrets}
              {{- with .Values.existingSecret }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        {{- with .Values.certificate.existingSecret }}
        - name: certificate
          projected:
            defaultMode: 256 # 0400
            sources:
              - secret:
                  name: {{ quote . }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              - secret:
                  name: {{ ternary . $config (empty $.Values.certificate.ca) | quote }}
                  items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
        {{- if .Values.stateDirectory }}
        - {{- include "pluto-supervisor.stateVolume" . | nindent 10 }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
