"""A release archive and a signed apt archive of the test's own, served on loopback."""

import contextlib
import functools
import hashlib
import http.server
import io
import os
import subprocess
import tarfile
import tempfile
import threading
from email.utils import formatdate
from types import SimpleNamespace

from tests.support.programs import stand_in, write_stand_in
from volery_services.bus import program
from volery_services.bus.install import debian, release


@contextlib.contextmanager
def serving(folder):
    """Yield the URL of the folder, and the list of the paths that have been requested."""
    requested = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            if self.path.startswith("/moved/"):  # The makers' site redirects each download too.
                self.send_response(302)
                self.send_header("Location", self.path.removeprefix("/moved"))
                self.end_headers()
            else:
                super().do_GET()

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested
        finally:
            server.shutdown()
            thread.join()


@contextlib.contextmanager
def fresh_machine(tmp_path, monkeypatch):
    """Volery in a new virtual environment on a system that is not Debian and has only a 2.9."""
    (environment := tmp_path / "venv/bin").mkdir(parents=True)
    system = write_stand_in(tmp_path / "system", "2.9.10")
    monkeypatch.setattr(program, "sys", SimpleNamespace(prefix=environment.parent, base_prefix=""))
    monkeypatch.setenv("PATH", f"{system.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv(program.VARIABLE, raising=False)
    monkeypatch.setattr(debian, "KEYRING", tmp_path / "keyring.gpg")
    name = f"nats-server-v{release.VERSION}-linux-{release.architecture()}.tar.gz"
    archive = tmp_path / "web" / f"v{release.VERSION}" / name

    def publish(content):
        monkeypatch.setitem(release.SHA256, release.architecture(), write_release(archive, content))

    publish(stand_in("2.15.3"))
    with serving(tmp_path / "web") as (url, requested):
        monkeypatch.setattr(release, "DOWNLOADS", f"{url}/moved")
        yield SimpleNamespace(
            home=tmp_path / "home",
            system=system,
            installed=environment / "nats-server",
            archive=archive,
            publish=publish,
            url=url,
            requested=requested,
        )


def write_release(path, program):
    """Write an archive that is laid out as the makers' are, and return its checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        for name, content in (("LICENSE", b"Apache-2.0"), ("nats-server", program)):
            member = tarfile.TarInfo(f"{path.name.removesuffix('.tar.gz')}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_apt_archive(folder, program):
    """Write a suite with one package. Return the public key of the new pair that signed it."""
    architecture = _run("dpkg", "--print-architecture").decode().strip()
    control = (
        f"Package: nats-server\nVersion: 2.15.1-1\nArchitecture: {architecture}\n"
        "Maintainer: Test <test@example.org>\nDescription: A stand-in\n"
    )
    _write(folder / "tree/DEBIAN/control", control.encode()).parent.chmod(0o755)
    _write(folder / "tree/usr/sbin/nats-server", program)
    _run("dpkg-deb", "--build", folder / "tree", package := folder / "nats-server.deb")

    size, digest = _size_and_digest(package)
    entry = f"{control}Filename: {package.name}\nSize: {size}\nSHA256: {digest}\n"
    suite, index = folder / "dists" / debian.SUITE, f"main/binary-{architecture}/Packages"
    size, digest = _size_and_digest(_write(suite / index, entry.encode()))
    release = (
        f"Codename: {debian.SUITE}\nDate: {formatdate(0, usegmt=True)}\nComponents: main\n"
        f"Architectures: {architecture}\nSHA256:\n {digest} {size} {index}\n"
    )
    return _sign(_write(suite / "Release", release.encode()), suite / "InRelease")


def _sign(text, signed):
    # The path of gpg's socket must be short, which that of a test's folder is not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        gpg = ("gpg", "--homedir", home, "--batch", "--passphrase", "")
        try:
            _run(*gpg, "--quick-generate-key", "test@example.org", "ed25519", "sign", "never")
            _run(*gpg, "--digest-algo", "SHA256", "--output", signed, "--clearsign", text)
            return _run(*gpg, "--export")
        finally:
            _run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


def _size_and_digest(path):
    return path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True).stdout
