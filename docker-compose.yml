# A whole cluster on one machine: `docker compose up`. See docs/compose.md.

x-restricted: &restricted
  user: "10001:10001"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  logging: {driver: local} # It rotates its files.

x-volery: &volery
  <<: *restricted
  image: ${VOLERY_IMAGE:-volery:local}
  pull_policy: never # `init` builds it. What a registry has under this name is someone else's.
  env_file: [{path: volery.env, required: false}]

x-environment: &environment
  VOLERY_HEALTH: 127.0.0.1:4790
  VOLERY_CREDENTIALS: /etc/volery/services

x-checked: &checked
  interval: 5s
  timeout: 5s
  start_period: 2m
  retries: 24 # Agents wait out an upgrade of the services, and `up --wait` must too.

x-service: &service
  <<: *volery
  restart: unless-stopped
  depends_on: [nats]
  environment: *environment
  volumes: ["services-credential:/etc/volery/services:ro"]
  healthcheck:
    <<: *checked
    test: # The image has no curl.
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/4790 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && grep -q '^HTTP/1.. 200' <&3

# The store uses the object store, and backups do, which run in the scheduler's container.
x-with-bucket: &with-bucket
  <<: *service
  env_file: [{path: volery.env, required: false}, {path: bucket.env, required: false}]
  environment:
    <<: *environment
    AWS_CONFIG_FILE: /etc/volery/bucket/config

x-garage-setup: &garage-setup
  <<: *volery
  profiles: [s3]
  entrypoint: [python, -m, volery_services.garage]
  volumes: ["objects:/var/lib/volery", "bucket-credential:/etc/volery/bucket"]

services:
  # Makes the certificates and credentials at the first start, and keeps them at later ones.
  init:
    <<: *volery
    build: {context: ., args: [BASE_IMAGE]}
    command: init --advertise nats --admin admin --shared-agent --monitor 127.0.0.1:8222
    environment: {VOLERY_EXPORT: /etc/volery} # Not a flag, so that a run with `--renew` has it too.
    network_mode: none
    volumes:
      - bus:/var/lib/volery
      - services-credential:/etc/volery/services
      - agents-credential:/etc/volery/agents
      - admin-credential:/etc/volery/admin

  nats:
    <<: *restricted
    image: ${NATS_IMAGE:-nats:2.15.3-alpine}
    command: sh /var/lib/volery/bus/server-1.sh
    restart: unless-stopped
    stop_grace_period: 30s
    # An upgrade restarts it, since `init` may have written a new start script.
    depends_on: {init: {condition: service_completed_successfully, restart: true}}
    ports: ["127.0.0.1:${BUS_PORT:-4747}:4747"]
    volumes: ["bus:/var/lib/volery"]
    healthcheck:
      <<: *checked
      test: wget -q -Y off -O /dev/null http://127.0.0.1:8222/healthz

  # Writes added and revoked users into the server's configuration.
  follower:
    <<: *service
    command: follower
    # It cannot write there, so an `init --renew` here is refused before it locks anyone out.
    environment: {VOLERY_HEALTH: "127.0.0.1:4790", VOLERY_EXPORT: /etc/volery}
    volumes: ["bus:/var/lib/volery"]

  scheduler:
    <<: *with-bucket
    command: serve scheduler
    volumes:
      - services-credential:/etc/volery/services:ro
      - bucket-credential:/etc/volery/bucket:ro
      - scheduler:/var/lib/volery

  detector:
    <<: *service
    command: serve detector

  store:
    <<: *with-bucket
    command: serve store
    depends_on:
      nats: {condition: service_started}
      objects-bucket: {condition: service_completed_successfully, required: false}
    volumes: ["services-credential:/etc/volery/services:ro", "bucket-credential:/etc/volery/bucket:ro"]

  # The profile `s3` runs an object store for files, and makes its settings, its bucket and a key.
  objects-init:
    <<: *garage-setup
    command: configure /var/lib/volery
    depends_on: {init: {condition: service_completed_successfully}}
    network_mode: none

  objects:
    <<: *restricted
    profiles: [s3]
    image: ${GARAGE_IMAGE:-dxflrs/garage:v2.2.0}
    entrypoint: [/garage, --config, /var/lib/volery/garage.toml, server]
    restart: unless-stopped
    depends_on: {objects-init: {condition: service_completed_successfully}}
    environment: {RUST_LOG: warn} # It would log each signed address.
    volumes: ["objects:/var/lib/volery"]

  objects-bucket:
    <<: *garage-setup
    command: provision /var/lib/volery /etc/volery/bucket/config
    network_mode: service:objects

  topology:
    <<: *service
    command: serve topology

  dashboard:
    <<: *service
    command: serve dashboard --dashboard 0.0.0.0:4780
    environment:
      <<: *environment
      VOLERY_DASHBOARD_URL: http://127.0.0.1:${DASHBOARD_PORT:-4780}
    ports: ["127.0.0.1:${DASHBOARD_PORT:-4780}:4780"]

  agent:
    <<: *service
    image: ${AGENT_IMAGE:-${VOLERY_IMAGE:-volery:local}}
    scale: ${AGENTS:-3}
    # It gives each user's jobs an account of their own. To hide their processes from each other too
    # would take SYS_ADMIN, so a node runs one user's jobs at a time.
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID, SETUID]
    # Compose does not tell a replica its number, so each locks the first that is free. A container
    # that replaces another is then the same node, with its cache, and leaves no dead one behind.
    entrypoint:
      - sh
      - -c
      - |
        chmod 700 .
        n=1
        until exec 9>"node-$$n.lock" && flock --nonblock 9; do n=$$((n + 1)); done
        exec volery "$$@" --name "node-$$n"
      - agent
    # An agent that is scaled away lets its jobs finish. When all of them stop, they evict at once.
    command: serve agent --drain-on-exit ${AGENT_DRAIN:-1h}
    stop_grace_period: ${AGENT_DRAIN:-1h}40s
    # They stop after the agents, which need them to hand their work back.
    depends_on: [scheduler, detector, store]
    environment:
      <<: *environment
      VOLERY_CREDENTIALS: /etc/volery/agents
      VOLERY_DRAIN_LAST_AGENT: "false"
      VOLERY_HIDE: /etc/volery
      VOLERY_RUN_AS: submitter
      VOLERY_GUEST_UID: ${GUEST_UID:-20000} # Within the 65,536 ids of a rootless engine.
      VOLERY_WORK_DIR: /var/lib/volery-jobs
      VOLERY_CLEAN: /tmp:/dev/shm:/dev/mqueue
      VOLERY_DATA_ACCOUNT: 10001
      VOLERY_DATA_DIRS: ${DATA_DIRS:-/data}
    cpus: ${AGENT_CPUS:-1}
    mem_limit: ${AGENT_MEMORY:-2g}
    memswap_limit: ${AGENT_MEMORY:-2g}
    pids_limit: 4096
    tmpfs: ["/tmp:exec,mode=1777"]
    volumes:
      - agents-credential:/etc/volery/agents:ro
      - agents:/var/lib/volery
      - jobs:/var/lib/volery-jobs
      - ${DATA:-data}:/data

  # The command line as the first admin: `docker compose run --rm admin nodes`.
  admin:
    <<: *volery
    profiles: [admin]
    environment: {VOLERY_CREDENTIALS: /etc/volery/admin}
    tmpfs: ["/tmp:mode=1777"] # `run` keeps the job's input there.
    volumes: ["admin-credential:/etc/volery/admin:ro"]

volumes:
  bus: # The log, output and files, and the originals of the keys.
  scheduler: # How far the log had come, so that damage to it is noticed.
  agents: # Each node's identity.
  jobs: # Scratch folders and caches.
  data:
  services-credential:
  agents-credential:
  admin-credential:
  objects: # With the profile `s3`: files.
  bucket-credential:
