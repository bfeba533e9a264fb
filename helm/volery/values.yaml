# docs/kubernetes.md and the pages that it lists explain these. values.schema.json refuses any other key.

# Of the services and of the sidecar beside NATS. An empty tag is the chart's appVersion.
image:
  repository: volery
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The services' settings, as in volery.toml. Agents have their own, below.
settings:
  forget_nodes: 10m  # A node is a pod, and the name of a deleted pod never returns.

# An existing bucket for sent files, results and checkpoints. Without one they lie on NATS's volume.
objectStore:
  url: ""  # As in s3://bucket/prefix.
  endpoint: ""  # Empty for Amazon S3.
  existingSecret: ""  # With AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Only stores and backups get it.

# Each service runs in pods of its own. One replica leads, and the others stand by.
services:
  # Any of these can be set for one service, as in `scheduler` below.
  defaults:
    replicas: 2
    maxUnavailable: 1  # Its disruption budget.
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 1Gi}
    env: []
    envFrom: []
    # labels, annotations, nodeSelector, tolerations, affinity, topologySpreadConstraints,
    # priorityClassName and serviceAccountName. Every `pod` in this file takes the same keys.
    pod: {}
  scheduler:
    resources:
      limits: {memory: 4Gi}
  detector: {}
  store: {}
  topology: {}
  dashboard:
    replicas: 1  # Or 0. Logins are kept in its memory.
  # It runs only if a pool is a DaemonSet or has no fixed number of replicas, and then as one pod.
  controller: {}

# The Jobs that run at an install or upgrade, and the guards of a DaemonSet's agents. They request
# nothing, so that they fit on a full cluster.
setup:
  resources:
    requests: {cpu: 0, memory: 0}
    limits: {memory: 4Gi}

# It speaks plain HTTP, so publish it only behind something that adds TLS.
dashboard:
  url: http://localhost:4780  # Where people reach it. With `ingress`, the default is https://HOST.
  service:
    type: ClusterIP
    port: 4780
    annotations: {}
  # It publishes the page and the HTTP API, and not /metrics, which has no login.
  ingress:
    enabled: false
    host: ""
    className: ""
    tlsSecret: ""  # Empty for the controller's default certificate.
    annotations: {}

# `labels` are those by which your Prometheus or Grafana selects each object.
monitoring:
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  grafanaDashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}

# A CronJob that writes backups to a volume of their own.
backup:
  enabled: false
  schedule: "17 2 * * *"
  timeZone: Etc/UTC
  keep: 3
  jobsOnly: false  # Leaves out output, files and checkpoints.
  timeoutSeconds: 21600
  storage:
    size: 100Gi  # It needs room for one backup more than `keep`.
    className: ""
    existingClaim: ""
  resources:
    requests: {cpu: 0, memory: 0}
    limits: {memory: 4Gi}
  pod: {}

nats:
  # The address of an existing server, or of three with commas. The chart then runs none.
  existingUrl: ""
  replicas: 1  # 1 or 3, for the life of the release.
  image:
    repository: nats
    tag: 2.15.3-alpine  # It needs a shell.
    pullPolicy: IfNotPresent
  storage:
    size: 30Gi  # By default output and files take up to 21G. They stop short of a smaller volume.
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

# The agents of the pool `default`, and the defaults for other pools.
agent:
  # All agents log in with one credential, so each can speak for any node: pods come and go with
  # names that nobody knows in advance. With `false` the bus has no such credential and the chart
  # runs no agents; add machines one by one with `volery node add`.
  sharedCredential: true
  kind: Deployment  # Or DaemonSet, for one agent on each Kubernetes node.
  replicas: 3  # With null, an autoscaler of your own may set the number.
  maxUnavailable: 1  # The pace of an upgrade, and a Deployment's disruption budget.
  # KEDA then sets the number of pods to the number of nodes that the pool's work needs.
  autoscaling:
    enabled: false
    minReplicas: 0
    maxReplicas: 10
    pollSeconds: 15
    idleSeconds: 300  # How long a pod stays after it was last needed.
  team: ""  # Reserves the pool's nodes for this team.
  lend: false  # Lets other teams' preemptible jobs borrow them.
  # Jobs run in this image. An empty repository is that of `image`. An empty tag is that of `image`
  # at the first install, and then stays as it is.
  image:
    repository: ""
    tag: ""
    pullPolicy: IfNotPresent
  # An agent offers its limits to jobs, or the whole host where it has none. As scratch disk it
  # offers its request for ephemeral-storage, which is 4Gi unless you set one.
  resources:
    limits: {cpu: 1, memory: 2Gi}
  # How long a pod that is told to stop lets its jobs run on. Then they move to other nodes.
  drainSeconds: 3600
  # Gives each user's jobs a Unix account of their own. It needs the `baseline` Pod Security level,
  # so set it to false under `restricted`. Either way, an agent runs one user's jobs at a time.
  runAsRoot: true
  # Lets jobs run in container images. It turns seccomp and AppArmor off for the agent's container,
  # and so needs the `privileged` Pod Security level. See docs/images.md.
  runImages: false
  gpus:
    count: 0
    resource: nvidia.com/gpu
  runtimeClassName: ""
  sharedMemory: 1Gi  # The size of /dev/shm. What is used of it counts towards the memory limit.
  scratch: {}  # The volume for scratch folders and caches, such as `ephemeral`. Default: emptyDir.
  # The kubelet's nodefs.available. An agent takes no work, and stores nothing, near this free share.
  evictionPercent: 10
  volumes: []
  volumeMounts: []
  args: []  # More flags for `volery serve agent`, such as --label=disk=ssd or --data=sets=/data.
  env: []
  envFrom: []
  settings: {}  # With `trust_users: true`, different users' jobs run side by side.
  pod: {}

# More pools, by name. Each takes any key of `agent` but sharedCredential, and inherits the rest:
#   gpu: {team: ml, gpus: {count: 4}, image: {repository: cuda-agent}, autoscaling: {enabled: true}}
pools: {}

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
  # These may read the dashboard's /metrics if a pool is autoscaled.
  autoscalerFrom:
    - podSelector:
        matchLabels: {app: keda-operator}
      namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [keda, kube-system, openshift-keda]}
