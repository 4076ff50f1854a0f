# README.md explains each value.

# What the objects' names begin with, in place of the release's name.
fullnameOverride: ""
# Labels for all objects and pods.
commonLabels: {}

# The gateway's nodes. One of these two is required. A node that stops matching is retired.
nodeSelector: {}
affinity: {}
tolerations: []

image:
  repository: localhost/pluto-supervisor
  # Empty is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The lines of "config setup", without that heading.
setup: ""
# conn sections, as in ipsec.conf. An empty string is refused, since it may come of a file that was cut short.
connections: null
# Lines as in ipsec.secrets. The same holds.
secrets: null
# A Secret of yours whose *.conf and *.secrets keys are read too.
existingSecret: ""
# Reload when any of these changes. Without it, run "pluto-supervisor reload" in each pod.
watchConfig: true

certificate:
  # A kubernetes.io/tls Secret. Connections use it with leftcert=gateway.
  existingSecret: ""
  # The CAs that sign the peers' certificates, in PEM, in place of that Secret's ca.crt.
  ca: ""

rollout:
  maxUnavailable: 1
  minReadySeconds: 30
  # With converged, a rollout stops at the first node whose tunnels don't come back, but also at one whose peer is down.
  readyWhen: ready

# How long an SA may live after its pluto has gone.
keepFor: 8h
# More flags for "pluto-supervisor run". Pluto's own go after "--".
extraArgs: []
# For an updown script of your own.
extraCapabilities: []
extraVolumes: []
extraVolumeMounts: []
extraEnv: []
# These run after the one that puts the stored guards.
initContainers: []
# On the host's network, only ClusterFirstWithHostNet resolves the cluster's names. Empty is the node's resolver.
dnsPolicy: ""

# There is no limit by default: a throttled pluto loses packets at each rekey.
resources:
  requests: {cpu: 50m, memory: 64Mi}

hold:
  # How long the gateway must have been away before a hold that has no successor removes its SAs and policies.
  cleanupAfterSeconds: 60
  resources:
    requests: {cpu: 5m, memory: 24Mi}

# The node's directory that both pods have as /run/pluto. It should be on a tmpfs.
runDirectory: /run/pluto-supervisor
# The node's directory in which the guards outlast a reboot. With "", a node is open from its boot until pluto has loaded its config.
stateDirectory: /var/lib/pluto-supervisor
# The kubelet evicts no pod of this class. Evicting both would retire the node.
priorityClassName: system-node-critical
podSecurityContext:
  seccompProfile: {type: RuntimeDefault}
podLabels: {}
podAnnotations: {}

metrics:
  # The port has no authentication, and is on the node's own network.
  enabled: false
  # Empty is the node's address.
  address: ""
  port: 9642
  # These two need the Prometheus Operator.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  rules:
    enabled: false
    labels: {}
    # Names of alerts to leave out.
    disabled: []
    # Fields to replace, by alert. For example: {PlutoNotReady: {for: 10m, labels: {severity: page}}}
    overrides: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
