# The supervisor as a gateway pod's entrypoint. The Secret "ipsec" has the *.conf and *.secrets files.
# It is the pod of the chart in packaging/helm, without the choice of nodes. Run hold.yaml beside it.
apiVersion: v1
kind: Pod
metadata:
  name: gateway
spec:
  hostNetwork: true
  automountServiceAccountToken: false
  priorityClassName: system-node-critical
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  # After a reboot, this closes the tunnels' traffic even if the gateway then can't start. Nor may its own failure keep that from starting.
  initContainers:
    - name: guard
      image: localhost/pluto-supervisor:0.2.0
      imagePullPolicy: IfNotPresent
      command: [sh, -c, pluto-supervisor guard || true]
      env:
        - {name: PLUTO_SUPERVISOR_STATE_DIR, value: /var/lib/pluto-supervisor}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL], add: [NET_ADMIN]}
        readOnlyRootFilesystem: true
      resources:
        requests: {cpu: 50m, memory: 64Mi}
      volumeMounts:
        - {name: run, mountPath: /run/pluto, readOnly: true}
        - {name: pluto-state, mountPath: /var/lib/pluto-supervisor, readOnly: true}
  containers:
    - name: pluto
      image: localhost/pluto-supervisor:0.2.0
      imagePullPolicy: IfNotPresent
      args: [run, --watch-config, --keep-for=8h]
      env:
        - {name: PLUTO_SUPERVISOR_STATE_DIR, value: /var/lib/pluto-supervisor}
      securityContext:
        allowPrivilegeEscalation: false
        # Without AUDIT_WRITE, pluto exits when it logs its first SA.
        capabilities: {drop: [ALL], add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW, AUDIT_WRITE]}
      # Exec probes, because a TCP port on the host's network would be open to all, and could clash.
      startupProbe:
        exec: {command: [pluto-supervisor, probe, live]}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 60
      livenessProbe:
        exec: {command: [pluto-supervisor, probe, live]}
        timeoutSeconds: 5
      readinessProbe:
        exec: {command: [pluto-supervisor, probe, ready]}
        periodSeconds: 5
        timeoutSeconds: 5
      resources:
        requests: {cpu: 50m, memory: 64Mi}
      volumeMounts:
        - {name: run, mountPath: /run/pluto}
        - {name: config, mountPath: /etc/ipsec.d, readOnly: true}
        - {name: pluto-state, mountPath: /var/lib/pluto-supervisor}
  volumes:
    # It outlives the pod, so the next supervisor replays the ledger, and hold knows what to remove in the end.
    - {name: run, hostPath: {path: /run/pluto-supervisor, type: DirectoryOrCreate}}
    - {name: config, secret: {secretName: ipsec, defaultMode: 0400}}
    # It outlives a reboot, and has the guards.
    - {name: pluto-state, hostPath: {path: /var/lib/pluto-supervisor, type: DirectoryOrCreate}}
