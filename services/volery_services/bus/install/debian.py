"""Fetches the nats-server of a newer Debian suite, from the mirror that this machine uses.

apt checks the archive's signature. It works in a temporary folder, so it needs no root, and
the machine's own packages and package lists stay as they are.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from volery.errors import VoleryError

SUITE = "forky"
"""This suite's package needs only the C library, and Debian 12's is new enough."""
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_COMMAND_S = 600
# The machine's hooks would act on its own lists and cache, and its settings might waive the
# signature. All else, such as a proxy, still applies.
_SETTINGS = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
Acquire::AllowInsecureRepositories "false";
APT::Get::AllowUnauthenticated "false";
APT::Update::Error-Mode "any";
APT::Sandbox::User "root";
Acquire::Retries "3";
Dir::Etc::SourceList "{work}/sources.list";
Dir::Etc::SourceParts "{work}/empty";
Dir::Etc::Preferences "{work}/empty/preferences";
Dir::Etc::PreferencesParts "{work}/empty";
Dir::State::Lists "{work}/lists";
Dir::State::status "/dev/null";
Dir::Cache "{work}/cache";
"""


def mirrors() -> list[str]:
    """Return the machine's apt sources that may be Debian's archive. Other systems have none.

    A vendor's source can look the same. It then lacks the suite or Debian's signature.
    """
    if not (KEYRING.exists() and shutil.which("apt-get")):
        return []
    fields = "$(COMPONENT) $(REPO_URI)"
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", fields)
    uris = (line.removeprefix("main ") for line in listed.splitlines() if line.startswith("main "))
    return [uri for uri in dict.fromkeys(uris) if "debian" in uri and "security" not in uri]


def fetch() -> bytes:
    """Return the program from the first mirror that has it."""
    failures = []
    for mirror in mirrors():
        with tempfile.TemporaryDirectory(prefix="volery-apt-") as work:
            try:
                return _fetch_from(mirror, Path(work))
            except VoleryError as error:
                failures.append(error.message)
    raise VoleryError("unavailable", "; ".join(failures) or "apt has no Debian mirror here")


def _fetch_from(mirror: str, work: Path) -> bytes:
    for folder in ("empty", "lists/partial", "cache/archives/partial"):
        (work / folder).mkdir(parents=True)
    source = f"deb [signed-by={KEYRING} target=Packages] {mirror} {SUITE} main\n"
    (work / "sources.list").write_text(source)
    (work / "apt.conf").write_text(_SETTINGS.format(work=work))
    apt = ("apt-get", "-qq", "--config-file", work / "apt.conf")
    _run(*apt, "update")
    _run(*apt, "download", "nats-server", cwd=work)
    for package in work.glob("nats-server_*.deb"):
        _run("dpkg-deb", "--extract", package, work / "unpacked")
    for program in work.glob("unpacked/usr/*bin/nats-server"):
        return program.read_bytes()
    raise VoleryError("not_found", "Debian's package holds no nats-server")


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_S
        )
    except subprocess.TimeoutExpired:
        raise VoleryError("timeout", f"{command[0]} took over {_COMMAND_S} s") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        cause = next((line[3:] for line in lines if line.startswith("E: ")), " ".join(lines))
        raise VoleryError("unavailable", f"{command[0]} failed: {cause}")
    return done.stdout.decode(errors="replace")
