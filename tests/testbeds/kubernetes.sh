#!/bin/bash
# kubernetes.sh PYTHON [PYTEST-ARGUMENTS]: check the chart on a real Kubernetes node, in the sandbox.
#
# For Debian 12, as root, with what install-docker.sh needs. Tools are kept outside the repository.
set -euo pipefail
. "$(dirname "$0")/docker-cache.sh"
python=$1
shift

tools=$cache/kubernetes
export PATH=$tools/bin:$clients:$PATH
"$beds/install-docker.sh"
[ -x /usr/lib/cni/bridge ] && type conntrack openssl &>/dev/null ||
    "$repository/scripts/install-package" conntrack containernetworking-plugins openssl
[ -x "$tools/bin/kubelet" ] || micromamba create --quiet --yes --prefix "$tools" --channel conda-forge \
    kubernetes-{server,node,client}=1.34 etcd coredns

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bash "$beds/sandbox.sh" "$beds/with-docker.sh" "$beds/save-images.sh" "$scratch/images.tar"
bash "$beds/sandbox.sh" "$beds/with-kube.sh" "$beds/with-node.sh" "$scratch/images.tar" \
    "$python" -m pytest --verbose --exitfirst --timeout 900 --basetemp "$scratch/tests" \
    "$beds/../deployment/kubernetes/checks.py" "$@"
