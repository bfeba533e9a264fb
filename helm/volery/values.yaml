# docs/kubernetes.md explains these. A key that values.schema.json does not know is refused.

# Of the services and of the sidecar beside NATS. An empty tag is the chart's appVersion.
image:
  repository: volery
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The services' settings, as in volery.toml. Agents have their own, below.
settings:
  forget_nodes: 10m  # A node is a pod, and the name of a deleted pod never returns.

# Each service runs in pods of its own. One replica leads, and the others stand by.
services:
  # Any of these can be set for one service, as in `scheduler` below.
  defaults:
    replicas: 2
    maxUnavailable: 1  # Its disruption budget.
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 1Gi}
    # nodeSelector, tolerations, affinity, priorityClassName, serviceAccountName and annotations.
    pod: {}
  scheduler:
    resources:
      limits: {memory: 4Gi}
  detector: {}
  store: {}
  topology: {}
  dashboard:
    replicas: 1  # Or 0. Logins are kept in its memory.

# It speaks plain HTTP, so publish it only behind something that adds TLS.
dashboard:
  url: http://localhost:4780  # Where people reach it: a port-forward, or your Ingress.
  service:
    type: ClusterIP
    port: 4780
    annotations: {}

nats:
  # The address of an existing server, or of three with commas. The chart then runs none.
  existingUrl: ""
  replicas: 1  # 1 or 3, for the life of the release.
  image:
    repository: nats
    tag: 2.15.3-alpine  # It needs a shell.
    pullPolicy: IfNotPresent
  storage:
    size: 30Gi  # Keep it well above output_store_size and file_store_size together: 21G by default.
    className: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  sidecarResources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}
  pod: {}
  # The Service by which users reach the bus.
  service:
    type: ClusterIP
    port: 4747
    annotations: {}
    # Its names or addresses outside Kubernetes. They go into the generated certificate, and the
    # first into the admin's credential. With none, that credential is for a port-forward.
    hosts: []

agent:
  # All agents log in with one credential, so each can speak for any node: pods come and go with
  # names that nobody knows in advance. With `false` the bus has no such credential and the chart
  # runs no agents; add machines one by one with `volery node add`.
  sharedCredential: true
  kind: Deployment  # Or DaemonSet, for one agent on each Kubernetes node.
  replicas: 3
  maxUnavailable: 1  # A Deployment's disruption budget, or the pace of a DaemonSet's upgrade.
  # Jobs run in this image. An empty repository is that of `image`. An empty tag is that of `image`
  # at the first install, and then stays as it is.
  image:
    repository: ""
    tag: ""
    pullPolicy: IfNotPresent
  # An agent offers its limits to jobs, or the whole host where it has none.
  resources:
    limits: {cpu: 1, memory: 2Gi}
  # How long a pod that is told to stop lets its jobs run on. Then they move to other nodes.
  drainSeconds: 3600
  # Gives each user's jobs a Unix account of their own. It needs the `baseline` Pod Security level,
  # so set it to false under `restricted`. Either way, an agent runs one user's jobs at a time.
  runAsRoot: true
  gpus:
    count: 0
    resource: nvidia.com/gpu
  runtimeClassName: ""
  sharedMemory: 1Gi  # The size of /dev/shm. What is used of it counts towards the memory limit.
  scratch: {}  # The volume for scratch folders and caches, such as `ephemeral`. Default: emptyDir.
  volumes: []
  volumeMounts: []
  args: []  # More flags for `volery serve agent`, such as --label=disk=ssd or --data=sets=/data.
  env: []
  settings: {}  # With `trust_users: true`, different users' jobs run side by side.
  pod: {}

# The names of Secrets to use. What is left empty is generated once, and then kept.
existingSecrets:
  service: ""  # service.json
  agent: ""  # agent.json
  admin: ""  # client.json
  tls: ""  # tls.crt, tls.key and ca.crt
  storeKey: ""  # store.key, to encrypt the bus's volume from the first install. Never generated.

admin: admin  # The first user's name, in a generated credential.

# The release's pods accept only what they need from each other. These lists admit others, each as
# the `from` of a NetworkPolicy. A port-forward needs no entry.
networkPolicy:
  enabled: true
  busFrom: []
  dashboardFrom: []
  agentsFrom: []
