# The supervisor as a native sidecar (Kubernetes 1.29 and later), beside a controller that shares only /run/pluto.
# The controller's whack must be of the same Libreswan build. The Secret "ipsec" has the *.secrets files.
apiVersion: v1
kind: Pod
metadata:
  name: controller
spec:
  hostNetwork: true
  automountServiceAccountToken: false
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: pluto
      restartPolicy: Always
      image: localhost/pluto-supervisor:0.2.0
      imagePullPolicy: IfNotPresent
      args: [run]
      securityContext:
        allowPrivilegeEscalation: false
        # Without AUDIT_WRITE, pluto exits when it logs its first SA.
        capabilities: {drop: [ALL], add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW, AUDIT_WRITE]}
      # Exec probes, because a TCP port on the host's network would be open to all, and could clash.
      # The controller starts once this one passes.
      startupProbe:
        exec: {command: [pluto-supervisor, probe, ready]}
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
  containers:
    - name: controller
      # Your controller goes here.
      image: localhost/pluto-supervisor:0.2.0
      imagePullPolicy: IfNotPresent
      command: [sleep, infinity]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: run, mountPath: /run/pluto}
  volumes:
    # It outlives the container, so the next supervisor replays the ledger.
    - {name: run, emptyDir: {}}
    - {name: config, secret: {secretName: ipsec, defaultMode: 0400}}
