"""A real S3-compatible server on loopback."""

import configparser
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import botocore.config
import botocore.session
import psutil
import pytest
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.ports import claim_ports
from tests.support.waiting import eventually
from volery_services import garage

BUCKET, KEY, SECRET = garage.BUCKET, "volery-tests", "not-a-real-secret"
PROGRAMS = {"garage": "garage", "minio": "minio", "seaweedfs": "weed"}


class ObjectStore:
    def __init__(self, folder: Path, kind="minio", host="127.0.0.1"):
        path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
        self._program = shutil.which(PROGRAMS[kind], path=path)
        if not self._program:
            pytest.skip(f"needs {kind}: run tests/testbeds/install-object-stores.sh")
        self.kind, self.folder = kind, folder
        self.port, self._claim = claim_ports()
        self.endpoint = f"http://{host}:{self.port}"
        self.settings = {"file_store": f"s3://{BUCKET}/a/b", "file_store_endpoint": self.endpoint}
        self.keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        folder.mkdir(parents=True)

    def __enter__(self):
        self._launch()
        if self.kind == "garage":
            garage.provision(self.folder, file := self.folder / "aws", self.endpoint)
            (written := configparser.ConfigParser()).read(file)
            self.keys = {name: written["default"][name] for name in self.keys}
        self.env = {name.upper(): text for name, text in self.keys.items()}
        self.env["AWS_EC2_METADATA_DISABLED"] = "true"
        config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={})
        self.client = botocore.session.get_session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, config=config, **self.keys
        )
        eventually(self._is_ready)
        return self

    def __exit__(self, *_):
        self.kill()
        self._claim.close()

    def start(self):
        self._launch()
        eventually(self._is_ready)

    def _launch(self):
        (self.folder / "data").mkdir(exist_ok=True)
        arguments, env = getattr(self, f"_{self.kind}")()
        with (self.folder / "log").open("ab") as log:
            self.process = psutil.Popen(
                [self._program, *map(str, arguments)],
                env={"HOME": str(self.folder), "PATH": os.environ["PATH"], **env},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()

    def objects(self):
        """The size of each chunk's object, by its key."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        found = (each for page in pages for each in page.get("Contents", ()))
        return {it["Key"]: it["Size"] for it in found if not it["Key"].endswith("probe")}

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        with contextlib.suppress(BotoCoreError, ClientError):
            self.client.create_bucket(Bucket=BUCKET)
        with contextlib.suppress(BotoCoreError, ClientError):
            return self.client.put_object(Bucket=BUCKET, Key="probe", Body=bytes(100_000))

    def _garage(self):
        garage.configure(self.folder, "127.0.0.1", self.port)
        return ["--config", "garage.toml", "server"], {"RUST_LOG": "warn"}

    def _minio(self):
        env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_CI_CD": "on"}
        env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        return [
            "server",
            "--quiet",
            "--address",
            self.endpoint.removeprefix("http://"),
            "data",
        ], env

    def _seaweedfs(self):
        admin = {"name": "admin", "actions": ["Admin", "Read", "Write", "List"]}
        admin["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (self.folder / "s3.json").write_text(json.dumps({"identities": [admin]}))
        arguments = ["server", "-dir=data", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        arguments += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
        arguments += ["-volume.max=100", "-master.volumeSizeLimitMB=1024"]
        for n, part in enumerate(("s3", "master", "volume", "filer")):
            arguments += [f"-{part}.port={self.port + n}", f"-{part}.port.grpc={self.port + n + 4}"]
        return arguments, {}
