"""`volery install-server`, which installs a nats-server that is recent enough for a team."""

import contextlib
import os
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from volery.errors import VoleryError
from volery.transport.bus import Version, format_version
from volery_services.cli.flags import option, switch
from volery_services.cli.terminal import say

app = typer.Typer()

Fetch = Callable[[], bytes]
Source = StrEnum("Source", "DEBIAN RELEASE")


@app.command()
def install_server(
    source: Annotated[
        Source | None, option("Default: Debian's archive on Debian, else the release.")
    ] = None,
    archive: Annotated[str | None, option("A copy of the NATS release.", "FILE|URL")] = None,
    to: Annotated[
        Path | None, option("Default: where Volery looks first.", "DIR", file_okay=False)
    ] = None,
    force: Annotated[bool, switch("--force", "Replace even a current server.")] = False,
) -> None:
    """Install a current nats-server unless there is one, and print its path.

    It comes from Debian's signed archive, or from the NATS project with a pinned checksum. It
    needs no root, and the system's own nats-server stays as it is.
    """
    from volery_services.bus import program
    from volery_services.bus.install import target

    if archive and source is Source.DEBIAN:
        raise VoleryError("invalid", "--archive is a copy of the release, not of Debian's package")
    chosen = os.environ.get(program.VARIABLE)
    present = [to.absolute() / program.NAME] if to else [chosen, program.default_program()]
    if force or not (path := next(filter(_is_current, present), None)):
        path = (to.absolute() if to else target.default_folder()) / program.NAME
        version = _install(_sources(source, archive), path)
        say(f"installed nats-server {format_version(version)}; restart a running bus to use it")
    if chosen and not to and str(path) != chosen:
        say(f"${program.VARIABLE} names another program; unset it to use this one")
    print(path)


def _is_current(path: str | Path | None) -> bool:
    from volery_services.bus.program import version_of
    from volery_services.bus.versions import OLDEST_CURRENT

    with contextlib.suppress(VoleryError):
        return path is not None and version_of(path) >= OLDEST_CURRENT
    return False


def _sources(source: Source | None, archive: str | None) -> dict[str, Fetch]:
    """Return the sources to try, in order. Debian's mirror is first, as firewalls allow it."""
    from volery_services.bus.install import debian, release

    sources: dict[str, Fetch] = {}
    if source is Source.DEBIAN or (not (source or archive) and debian.mirrors()):
        sources[f"Debian {debian.SUITE}"] = debian.fetch
    if source is not Source.DEBIAN:
        sources[f"the makers' release {release.VERSION}"] = partial(release.fetch, archive)
    return sources


def _install(sources: dict[str, Fetch], path: Path) -> Version:
    from volery_services.bus.install.target import place

    for name, fetch in sources.items():
        say(f"getting nats-server from {name}")
        try:
            return place(fetch(), path)
        except VoleryError as error:
            if error.code == "invalid":
                raise
            say(error.message)
    remedy = "without a network, copy the makers' archive here and name it with --archive"
    raise VoleryError("failed", f"no server was installed; {remedy}")
