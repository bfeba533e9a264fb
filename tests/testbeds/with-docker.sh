#!/bin/bash
# sandbox.sh with-docker.sh CMD...: run CMD beside a Docker engine of its own, after install-docker.sh.
#
# The engine has the stand-in images $BASE_IMAGE and $NATS_IMAGE. In place of package indexes there
# are $TESTBED_WHEELS and $TESTBED_NODE_MODULES. Helm is on the PATH.
set -euo pipefail
: "${SANDBOX:?run this through sandbox.sh}"
. "$(dirname "$0")/docker-cache.sh"

for folder in "$clients" "$python_root" "$nats_root" "$wheels" "$node_client"; do
    [ -d "$folder" ] || { echo "$folder is missing: run $beds/install-docker.sh" >&2; exit 1; }
done
export BASE_IMAGE=stand-in/python:test NATS_IMAGE=stand-in/nats:test
export TESTBED_WHEELS=$wheels TESTBED_NODE_MODULES=$node_client/node_modules
export DOCKER_HOST=unix:///run/docker.sock DOCKER_CONFIG=$SANDBOX/docker-config
export DOCKER_BUILDKIT=1 COMPOSE_BAKE=false
export OTEL_SDK_DISABLED=true TESTCONTAINERS_RYUK_DISABLED=true TESTCONTAINERS_HOST_OVERRIDE=127.0.0.1

mkdir -p "$DOCKER_CONFIG/cli-plugins" "$SANDBOX/bin"
ln -s /usr/bin/docker "$SANDBOX/bin"  # The engine's own client. A newer one would need buildx.
PATH=$SANDBOX/bin:$clients:$PATH
ln -s "$clients/docker-compose" "$DOCKER_CONFIG/cli-plugins"
dockerd --data-root "$SANDBOX/docker" --host "$DOCKER_HOST" --dns 127.0.0.1 &>"$SANDBOX/dockerd.log" &
for _ in $(seq 600); do
    docker version &>/dev/null && break
    kill -0 $! || break
    sleep 0.1
done
docker version >/dev/null || { tail -20 "$SANDBOX/dockerd.log" >&2; exit 1; }

import() { tar -C "$1" -c . | docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin' - "$2"; }
import "$python_root" "$BASE_IMAGE" >/dev/null
import "$nats_root" "$NATS_IMAGE" >/dev/null
"$@"
