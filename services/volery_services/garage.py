"""Sets up the Garage server that Compose runs as an object store, since its image has no shell.

`python -m volery_services.garage configure HOME` runs before the server, and `provision HOME FILE`
beside it. Both can be repeated. FILE becomes an AWS configuration with the endpoint and a key.
"""

import json
import secrets
import shutil
import sys
import time
import tomllib
import urllib.request
from pathlib import Path
from typing import Any

from volery.transport.home import replacing

BUCKET = "volery"

_CONFIG = "garage.toml"
_START_S, _POLL_S = 120, 0.2


def configure(home: Path, host: str = "0.0.0.0", port: int = 3900) -> None:
    """Write the server's settings. Only the S3 port leaves loopback, as jobs share the network."""
    if (home / _CONFIG).exists():
        return
    settings = f"""
        metadata_dir = "{home}/meta"
        data_dir = "{home}/data"
        db_engine = "sqlite"
        metadata_fsync = true
        data_fsync = true
        compression_level = "none"
        block_size = "4MiB"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{port + 1}"
        rpc_public_addr = "127.0.0.1:{port + 1}"
        rpc_secret = "{secrets.token_hex(32)}"
        s3_api = {{ s3_region = "us-east-1", api_bind_addr = "{host}:{port}" }}
        admin.api_bind_addr = "127.0.0.1:{port + 2}"
        admin.admin_token = "{secrets.token_hex(32)}"
    """
    with replacing(home / _CONFIG) as file:
        file.writelines(f"{line.strip()}\n".encode() for line in settings.strip().splitlines())


def provision(home: Path, aws_config: Path, endpoint: str = "http://objects:3900") -> None:
    """Give the server its role, a bucket and a key, unless it has them."""
    admin = tomllib.loads((home / _CONFIG).read_text())["admin"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(call: str, **fields: object) -> Any:
        request = urllib.request.Request(
            f"http://{admin['api_bind_addr']}/v2/{call}",
            json.dumps(fields).encode() if fields else None,
            {"Authorization": f"Bearer {admin['admin_token']}"},
        )
        with opener.open(request, timeout=_START_S) as reply:
            return json.load(reply)

    give_up_at = time.monotonic() + _START_S
    while True:
        try:
            status = ask("GetClusterStatus")
            break
        except OSError:
            if time.monotonic() > give_up_at:
                raise
            time.sleep(_POLL_S)
    if not status["layoutVersion"]:
        role = {"zone": "here", "capacity": shutil.disk_usage(home).total, "tags": []}
        ask("UpdateClusterLayout", roles=[role | {"id": status["nodes"][0]["id"]}])
        ask("ApplyClusterLayout", version=1)
    [bucket, *_] = ask("ListBuckets") or [ask("CreateBucket", globalAlias=BUCKET)]
    key_id = (
        keys[0]["id"] if (keys := ask("ListKeys")) else ask("CreateKey", name=BUCKET)["accessKeyId"]
    )
    rights = {"read": True, "write": True}
    ask("AllowBucketKey", bucketId=bucket["id"], accessKeyId=key_id, permissions=rights)
    secret = ask(f"GetKeyInfo?id={key_id}&showSecretKey=true")["secretAccessKey"]
    fields = {
        "region": "us-east-1",
        "endpoint_url": endpoint,
        "aws_access_key_id": key_id,
        "aws_secret_access_key": secret,
    }
    with replacing(aws_config) as file:
        file.write("".join(["[default]\n", *(f"{k} = {v}\n" for k, v in fields.items())]).encode())


if __name__ == "__main__":
    step, *paths = sys.argv[1:]
    if step == "configure":
        configure(Path(paths[0]))
    else:
        provision(Path(paths[0]), Path(paths[1]))
