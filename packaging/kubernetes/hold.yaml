# Keeps NAT-T flowing while a node's gateway pod is away, and expires the SAs if it never returns.
# Deleted from a node that the gateway has left, it removes the SAs and policies, and the guards that are stored for the next boot.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pluto-hold
spec:
  selector:
    matchLabels: {app: pluto-hold}
  # The new one holds the ports before the old one lets go. That a successor comes is also how hold tells a rollout from the end.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 5
  template:
    metadata:
      labels: {app: pluto-hold}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      # It may wait for --cleanup-after twice: for the gateway to go, and for it to return.
      terminationGracePeriodSeconds: 180
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hold
          image: localhost/pluto-supervisor:0.2.0
          imagePullPolicy: IfNotPresent
          args: [hold, --keep-for=8h, --cleanup-after=60s]
          env:
            - {name: PLUTO_SUPERVISOR_STATE_DIR, value: /var/lib/pluto-supervisor}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            readOnlyRootFilesystem: true
          resources:
            requests: {cpu: 5m, memory: 24Mi}
          volumeMounts:
            - {name: run, mountPath: /run/pluto}
            - {name: pluto-state, mountPath: /var/lib/pluto-supervisor}
      volumes:
        - {name: run, hostPath: {path: /run/pluto-supervisor, type: DirectoryOrCreate}}
        - {name: pluto-state, hostPath: {path: /var/lib/pluto-supervisor, type: DirectoryOrCreate}}
