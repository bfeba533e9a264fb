"""Resolves, downloads and unpacks one image, with the rights of the rank that needs it."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import Progress, off_loop
from volery.files.unpacking import remove
from volery.messages.image_names import ImageName
from volery.messages.protocol import Cause
from volery.runtime import clock
from volery.transport.home import is_loopback
from volery.units import Size, format_seconds
from volery_services.agent.images import manifests, tools
from volery_services.agent.images.manifests import Configuration, Defaults, Manifest
from volery_services.agent.images.tools import ImageError, OutageError, Tools
from volery_services.agent.isolation.tenant import AGENT, Tenant
from volery_services.agent.keeper.launch import ResourceLimits
from volery_services.agent.node.capacity import bytes_on_disk
from volery_services.agent.pool import environment, helper_commands
from volery_services.agent.pool.keeper_pool import KeeperPool

ROOT, DEFAULTS = "root", "defaults.json"
"""What an unpacked image's folder holds."""

_LAYOUT = "layout"
_ANSWER_S = 60
_LONGEST_S = 6 * 3600
_LEAST_MEMORY_BYTES = 2 * limits.GIB
_NESTED_INDEXES = 3
_WATCH_S, _REST_PER_MEASURING_S = 0.05, 10
_SLACK_BYTES = limits.MIB

Reserve = Callable[[int], Awaitable[None]]
"""Makes room for this many more bytes, or raises."""


@dataclass
class Puller:
    """Use it within the rank's `Tenant.file_access`. It raises `ImageError` or `OutageError`."""

    name: ImageName
    login: str = field(repr=False)
    tools: Tools
    is_insecure: bool
    home: Path
    """A folder to create for the tools, which holds the login while they run."""
    pool: KeeperPool
    tenant: Tenant
    rank_limits: ResourceLimits
    progress: Progress

    def __post_init__(self) -> None:
        self._options: list[str] = []
        self._manifests: dict[str, bytes] = {}

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        registry = self.name.registry
        if self.login and ":" not in self.login:
            raise ImageError("its --image-secret must hold USER:PASSWORD")
        try:
            options = await off_loop(tools.prepare_home, self.home, registry, self.login)
            host = (registry or "").rpartition(":")[0] or registry or ""
            is_plain = self.is_insecure or is_loopback(host.strip("[]"))
            self._options = [*options, f"tls-verify={not is_plain}".lower()] if registry else []
            yield
        finally:
            await off_loop(remove, self.home)

    async def resolve(self) -> str:
        """Return the digest that the name stands for now, if this user may read the image."""
        name = self.name
        if name.registry is None:
            found = name.digest or await off_loop(
                manifests.digest_in_layout, Path(name.path), name.tag
            )
            await self._manifest(found)
            return found
        data = await self._inspect(f"@{name.digest}" if name.digest else f":{name.tag}")
        self._manifests[digest := manifests.digest_of(data)] = data
        return name.digest or digest

    async def pull(
        self, digest: str, folder: Path, most: int, for_download: Reserve, for_files: Reserve
    ) -> int:
        """Unpack the image into `folder`, which never holds over `most` bytes. Return its size."""
        data, layout = await self._own_manifest(digest), folder / _LAYOUT
        _require_room(expected := manifests.parse(Manifest, data).download_bytes, most)
        await for_download(expected)
        source = await self._source(data)
        copy = self.tools.copy(source, self._options, layout, has_policy=True)
        copying = self._skopeo(copy, _LONGEST_S, folder)
        await self._within(copying, layout, most, expected, for_download)
        layers = await off_loop(_read_layout, layout, folder / DEFAULTS)
        downloaded = await off_loop(bytes_on_disk, layout)
        size = await self._measure(layers, most - downloaded)
        _require_room(downloaded + size, most)
        if downloaded > expected:  # Layers grow when they are converted to gzip.
            await for_download(downloaded)
        await for_files(size)
        unpacking = self._run(self.tools.unpack(layout, folder / ROOT), _LONGEST_S, folder)
        if failure := await self._within(unpacking, folder, most):
            raise ImageError(f"it cannot be unpacked: {tools.cause_in(failure)}")
        await off_loop(remove, layout)
        if await off_loop((folder / ROOT).is_symlink):
            raise ImageError("its root is a link")
        return size

    async def _own_manifest(self, digest: str) -> bytes:
        """Return the manifest with this digest or, if that is an index, the one for this node."""
        for _ in range(_NESTED_INDEXES):
            manifest = manifests.parse(Manifest, data := await self._manifest(digest))
            if manifest.config:
                return data
            if manifest.manifests is None:
                raise ImageError("its manifest is of Docker's retired schema 1; push it again")
            digest = manifests.choose(manifest.manifests, manifests.own_platform()).digest
        raise ImageError("its indexes are nested too deeply")

    async def _manifest(self, digest: str) -> bytes:
        if self.name.registry is None:
            return await off_loop(manifests.read_blob, Path(self.name.path), digest)
        data = self._manifests.get(digest) or await self._inspect(f"@{digest}")
        if manifests.digest_of(data) != digest:
            raise ImageError(f"the registry sent another manifest than {digest}")
        return data

    async def _inspect(self, suffix: str) -> bytes:
        """Fetch a manifest. It goes through a file, since its digest covers every byte."""
        argv = self.tools.inspect(self._repository + suffix, self._options)
        script = f'exec "$@" >{shlex.quote(str(file := self.home / "manifest"))}'
        await self._skopeo(["/bin/sh", "-c", script, "sh", *argv], _ANSWER_S)
        return await off_loop(manifests.read_document, file)

    @property
    def _repository(self) -> str:
        return f"docker://{self.name.registry}/{self.name.path}"

    async def _source(self, manifest: bytes) -> str:
        """Name exactly this manifest. In a layout skopeo takes only tags, so we make one for it."""
        if self.name.registry:
            return f"{self._repository}@{manifests.digest_of(manifest)}"
        await off_loop((view := self.home / _LAYOUT).mkdir)
        await off_loop((view / "blobs").symlink_to, Path(self.name.path, "blobs"))
        await off_loop(manifests.write_index, view, manifest)
        return f"oci:{view}:{tools.TAG}"

    async def _measure(self, layers: list[str], most: int) -> int:
        account = "{}:{}".format(*ids[:2]) if (ids := self.tenant.ids) else ""
        argv = [*environment.bare_python("images.layers"), account, str(most), *layers]
        spec = helper_commands.launch_spec(argv, "/", environment.of_node(), _LONGEST_S)
        spec.sandbox = self.tenant.sandbox
        end, output = await helper_commands.run(self.pool, spec)
        if end.cause is not Cause.EXIT:
            raise VoleryError("unavailable", end.detail or "measuring its layers was cut short")
        if end.exit_code:
            raise ImageError(tools.cause_in(output))
        return int(output)

    async def _skopeo(self, argv: list[str], limit_s: float, folder: Path | None = None) -> str:
        if failure := await self._run(argv, limit_s, folder):
            raise tools.skopeo_error(failure, self.name, has_login=bool(self.login))
        return ""

    async def _run(self, argv: list[str], limit_s: float, folder: Path | None) -> str:
        """Run a tool, which may write to `folder` of the cache. Return its message if it fails."""
        spec = helper_commands.launch_spec(argv, "/", tools.environment(self.home), limit_s)
        spec.ids, spec.sandbox = self.tenant.ids, self.tenant.may_write(folder).sandbox
        cpus, memory, processes = self.rank_limits
        memory = memory and max(memory, _LEAST_MEMORY_BYTES)
        spec.limits, spec.umask = (cpus and max(cpus, 2), memory, processes), 0o022
        end, output = await helper_commands.run(self.pool, spec)
        if end.cause is Cause.TIME_LIMIT:
            raise OutageError(f"it took over {format_seconds(limit_s)}")
        if end.cause is not Cause.EXIT:
            raise VoleryError("unavailable", end.detail or f"{argv[0]} was cut short")
        for secret in filter(None, self.login.partition(":")[2:]):  # A registry may quote it.
            output = output.replace(secret, "***")
        return (output.strip() or f"exited with code {end.exit_code}") if end.exit_code else ""

    async def _within(
        self,
        work: Awaitable[str],
        folder: Path,
        most: int,
        total: int = 0,
        grow: Reserve | None = None,
    ) -> str:
        """Await a tool, but stop it if `folder` outgrows `most`, as sizes may have been false.

        With a `total` it is a download, which shows its progress and must not stall. `grow` is
        asked for more room if it passes that total.
        """
        task, size, grew_at = asyncio.ensure_future(work), 0, clock.now()
        pause_s = _WATCH_S
        try:
            while not (await asyncio.wait([task], timeout=pause_s))[0]:
                began_at, before = clock.now(), size
                with AGENT.file_access():  # An image may close its folders to their owner.
                    size = await off_loop(bytes_on_disk, folder)
                _require_room(size - _SLACK_BYTES, most)
                if grow and size > total + _SLACK_BYTES:
                    await grow(size)
                grew_at = grew_at if size == before else began_at
                if total and began_at - grew_at > _ANSWER_S:
                    raise OutageError(f"it sent nothing for {format_seconds(_ANSWER_S)}")
                self.progress("", size, total)
                pause_s = max(_WATCH_S, _REST_PER_MEASURING_S * (clock.now() - began_at))
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            self.progress("", 0, 0)


def read_defaults(folder: Path) -> Defaults:
    return manifests.parse(Defaults, manifests.read_document(folder / DEFAULTS))


def _read_layout(layout: Path, defaults: Path) -> list[str]:
    """Check the platform of a downloaded image, save its defaults, and return its layers' paths."""
    digest = manifests.digest_in_layout(layout, tools.TAG)
    manifest = manifests.parse(Manifest, manifests.read_blob(layout, digest))
    if not manifest.config:
        raise ImageError("it has no configuration")
    found = manifests.parse(Configuration, manifests.read_blob(layout, manifest.config.digest))
    if not found.architecture:
        raise ImageError("it is an artifact of another kind, and no container image")
    if str(found) != str(own := manifests.own_platform()):
        raise manifests.wrong_platform([found], own)
    defaults.write_text((found.config or Defaults()).model_dump_json(by_alias=True))
    return [str(manifests.blob_path(layout, layer.digest)) for layer in manifest.layers or ()]


def _require_room(size: int, most: int) -> None:
    if size > most:
        cause = f"its download and its files together take over {Size(most)}"
        raise ImageError(f"{cause}; an admin can raise the node's `cache_size`")
