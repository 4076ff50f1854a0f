# Keeps NAT-T flowing while a node's gateway pod is away, and expires the SAs if it never returns.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pluto-hold
spec:
  selector:
    matchLabels: {app: pluto-hold}
  # The new one holds the ports before the old one lets go.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: pluto-hold}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hold
          image: localhost/pluto-supervisor:latest
          imagePullPolicy: IfNotPresent
          args: [hold]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            readOnlyRootFilesystem: true
