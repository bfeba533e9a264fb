"""Small container images that are made on the spot, and a real registry to serve them."""

import base64
import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import bcrypt
import pytest

from tests.support.ports import claim_ports
from tests.support.waiting import eventually
from volery_services.agent.images import manifests

FETCHED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "volery-testbeds/images-1")
WITH_IMAGES = {"VOLERY_IMAGES": "true"}
OWN = manifests.own_platform().architecture
OTHER = "s390x"
_TYPE = "application/vnd.oci.image"


def require_tools():
    if not (FETCHED.exists() and all(map(shutil.which, ("skopeo", "umoci", "bwrap")))):
        pytest.skip("needs skopeo, umoci, bubblewrap and tests/testbeds/install-images.sh")


def entry(name, content=b"", **attributes):
    """One member of a layer. Its attributes are those of `TarInfo`."""
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(content), 0o755
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info, content


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, type=kind, linkname=target)


def layer(*entries):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return gzip.compress(data.getvalue(), 1, mtime=0)


def busybox():
    """A layer with a static shell and its commands, and no C library."""
    names = subprocess.check_output([FETCHED / "busybox", "--list"], text=True).split()
    links = [link(f"bin/{name}", "busybox") for name in names if name != "busybox"]
    accounts = entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n", mode=0o644)
    return layer(entry("bin/busybox", (FETCHED / "busybox").read_bytes()), accounts, *links)


def auth_file(host, login):
    return json.dumps({"auths": {host: {"auth": base64.b64encode(login.encode()).decode()}}})


class Layout:
    """An OCI image layout. Its methods return the descriptor of what they add."""

    def __init__(self, folder):
        self.folder, self._tags = folder, {}
        (folder / "blobs/sha256").mkdir(parents=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def image(self, tag, *layers, architecture=OWN, **defaults):
        """`defaults` are fields of the configuration, such as `Cmd`."""
        ids = [f"sha256:{_digest_unpacked(it)}" for it in layers]
        platform = {"os": "linux", "architecture": architecture}
        config = platform | {"config": defaults, "rootfs": {"type": "layers", "diff_ids": ids}}
        manifest = {
            "config": self._blob(json.dumps(config).encode(), "config.v1+json"),
            "layers": [self._blob(it, "layer.v1.tar+gzip") for it in layers],
        }
        return self._tagged(tag, manifest, "manifest.v1+json") | {"platform": platform}

    def index(self, tag, *images):
        return self._tagged(tag, {"manifests": images}, "index.v1+json")

    def name(self, tag):
        return f"oci:{self.folder}:{tag}"

    def _tagged(self, tag, fields, kind):
        document = {"schemaVersion": 2, "mediaType": f"{_TYPE}.{kind}", **fields}
        added = self._blob(json.dumps(document).encode(), kind)
        self._tags[tag] = added | {"annotations": {"org.opencontainers.image.ref.name": tag}}
        index = {"schemaVersion": 2, "manifests": list(self._tags.values())}
        (self.folder / "index.json").write_text(json.dumps(index))
        return added

    def _blob(self, data, kind):
        manifests.blob_path(self.folder, digest := manifests.digest_of(data)).write_bytes(data)
        return {"mediaType": f"{_TYPE}.{kind}", "digest": digest, "size": len(data)}


def _digest_unpacked(data):
    with gzip.open(io.BytesIO(data)) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class Registry:
    """Debian's docker-registry on loopback. With a `login`, USER:PASSWORD, it serves only that."""

    def __init__(self, folder, login=None):
        folder.mkdir()
        self._folder, self._login, self._log = folder, login, folder / "log"
        self.port, self._claim = claim_ports()
        self.host = f"127.0.0.1:{self.port}"
        settings = {
            "version": 0.1,
            "log": {"level": "error"},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": self.host},
        }
        if login:
            user, _, password = login.encode().partition(b":")
            (logins := folder / "logins").write_bytes(
                user + b":" + bcrypt.hashpw(password, bcrypt.gensalt(4))
            )
            settings["auth"] = {"htpasswd": {"realm": "test", "path": str(logins)}}
        (folder / "settings.yml").write_text(json.dumps(settings))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._claim.close()

    def start(self):
        command = [FETCHED / "docker-registry", "serve", self._folder / "settings.yml"]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env={})
        eventually(self._listens)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def push(self, layout, tag, name, *options):
        """Return the image's name in the registry."""
        login = f"--dest-creds={self._login}" if self._login else "--dest-no-creds"
        copy = ["copy", "--quiet", "--all", "--dest-tls-verify=false", login, *options]
        places = layout.name(tag), f"docker://{self.host}/{name}"
        env = {
            "HOME": str(self._folder),
            "_CONTAINERS_ROOTLESS_UID": "1",
            "PATH": os.environ["PATH"],
        }
        subprocess.run(["skopeo", "--insecure-policy", *copy, *places], env=env, check=True)
        return f"{self.host}/{name}"

    def requests(self, text):
        """Count the requests that it has granted, and whose line in its log has this text."""
        return sum(text in line and '" 200 ' in line for line in self._log.read_text().splitlines())

    def _listens(self):
        assert self._process.poll() is None, self._log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
