#!/bin/bash
# Put the S3-compatible servers that the tests run into .venv/bin. It needs micromamba, and is safe to repeat.
set -euo pipefail
target=${XDG_CACHE_HOME:-$HOME/.cache}/volery-testbeds/object-stores-1
[ -e "$target/done" ] || micromamba create --quiet --yes --prefix "$target" --channel conda-forge \
    garage=2.2.0 minio-server=2025.01.20.14.49.07 seaweedfs=4.18 >/dev/null
touch "$target/done"
ln -sf "$target"/bin/{garage,minio,weed} "$(dirname "$0")/../../.venv/bin"
