"""The command lines of skopeo and umoci, and what their failures mean."""

import base64
import errno
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from volery.messages.image_names import ImageName

TAG = "image"
"""The name of the one image in each layout that we make."""

_POLICY = "/etc/containers/policy.json"
_PASSED_ON = re.compile(r"PATH|LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)|(?i:\w+_proxy)")
_ONLY_THE_FILE = 'credential-helpers = ["containers-auth.json"]\n'
_MISSING = re.compile(r"manifest unknown|name unknown|not found|\b404\b|no such host", re.I)
_REFUSED = re.compile(r"unauthorized|denied|authentication required|invalid username|\b40[13]\b")
_UNTRUSTED = re.compile(r"x509:|HTTP response to HTTPS")
_HOPELESS = re.compile(r"Source image rejected|unsupported|not supported|invalid policy", re.I)
_PREAMBLE = re.compile(r"^Error parsing image name \S+ ")  # skopeo says so of valid names too.
_CAUSE_CHARACTERS = 200


class ImageError(Exception):
    """The image cannot run, and another try would not change that."""


class OutageError(Exception):
    """The registry failed in a way that may pass."""


class Tools(NamedTuple):
    """The paths of the three programs."""

    skopeo: str
    umoci: str
    bwrap: str

    def inspect(self, source: str, options: list[str]) -> list[str]:
        return [self.skopeo, "inspect", "--raw", *(f"--{it}" for it in options), source]

    def copy(self, source: str, options: list[str], layout: Path, *, has_policy: bool) -> list[str]:
        """Layers are stored as gzip, which every release of umoci reads."""
        policy = [] if has_policy and os.path.exists(_POLICY) else ["--insecure-policy"]
        own = ("--quiet", "--remove-signatures", "--dest-compress-format=gzip")
        given = (f"--src-{it}" for it in options)
        return [self.skopeo, *policy, "copy", *own, *given, source, f"oci:{layout}:{TAG}"]

    def unpack(self, layout: Path, root: Path) -> list[str]:
        return [self.umoci, "raw", "unpack", "--rootless", f"--image={layout}:{TAG}", str(root)]


def environment(home: Path) -> dict[str, str]:
    """Return variables under which the tools find nothing of the agent's but its proxy and CAs."""
    passed = {name: text for name, text in os.environ.items() if _PASSED_ON.fullmatch(name)}
    own = dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(home))
    # Without the last, root's skopeo would keep a database in /var/lib/containers.
    return passed | own | {"_CONTAINERS_ROOTLESS_UID": "1"}


def prepare_home(home: Path, registry: str | None, login: str) -> list[str]:
    """Write skopeo's settings, and return the options with which it uses only this login.

    A `registries.conf` in the home replaces the machine's, which may name credential helpers. An
    empty folder of certificates replaces the machine's, which may hold client keys.
    """
    home.mkdir(0o700)
    (settings := home / ".config/containers").mkdir(parents=True)
    (settings / "registries.conf").write_text(_ONLY_THE_FILE)
    (certificates := home / "certificates").mkdir()
    if not (login and registry):
        return [f"cert-dir={certificates}", "no-creds"]
    logins = {registry: {"auth": base64.b64encode(login.encode()).decode()}}
    (file := home / "auth.json").write_text(json.dumps({"auths": logins}))
    return [f"cert-dir={certificates}", f"authfile={file}"]


def cause_in(output: str) -> str:
    """Return the end of a tool's message, where it says why, without the fields of its logger."""
    if os.strerror(errno.ENOSPC).lower() in output.lower():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    text = output.strip().rpartition("level=fatal msg=")[2].replace('\\"', "").replace("\\n", " ")
    text = " ".join(re.sub(r'["⨯\x00-\x1f]', " ", text).split())  # noqa: RUF001
    text = _PREAMBLE.sub("", text)
    return text if len(text) <= _CAUSE_CHARACTERS else f"... {text[-_CAUSE_CHARACTERS:]}"


def skopeo_error(output: str, name: ImageName, *, has_login: bool) -> ImageError | OutageError:
    """Work out from skopeo's message whether the job or the registry is at fault."""
    cause = cause_in(output)
    if name.registry is None:
        return ImageError(f"it cannot be copied: {cause}")
    words = output  # The image's name may hold any of the words that we look for.
    for part in (
        f"/{name.path}",
        name.registry,
        f":{name.tag}",
        f"/{name.tag}",
        f" {name.tag} in ",
    ):
        words = words.replace(part, " ")
    if _UNTRUSTED.search(words):
        remedy = "the node must trust its certificate, or list it in `insecure_registries`"
        return ImageError(f"{name.registry} has no valid TLS; {remedy} ({cause})")
    if _REFUSED.search(words) and has_login:
        return ImageError(f"{name.registry} refused the login, or has no such image ({cause})")
    if _REFUSED.search(words):
        remedy = "if it is private, give --image-secret"
        return ImageError(f"{name.registry} has no such public image; {remedy} ({cause})")
    if _MISSING.search(words):
        return ImageError(f"it does not exist ({cause})")
    return ImageError(cause) if _HOPELESS.search(words) else OutageError(cause)
