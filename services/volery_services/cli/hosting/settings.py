"""The cluster's settings, from `volery.toml` and `VOLERY_*` variables, and a node's flags."""

import os
import re
import tomllib
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from volery import limits
from volery.errors import VoleryError
from volery.messages.pools import PoolSettings
from volery.messages.profile import DEFAULT_POOL
from volery.messages.spec import Counters, Cpus, Folder, Gpus, Identifier, Labels, Name, Span, Text
from volery.messages.timing import Timing
from volery.units import Bandwidth, Bytes, Duration, Size
from volery.wire import Request

if TYPE_CHECKING:
    from volery_services.store.bucket import BucketSettings


def _at_least_a_mebibyte(size: Size) -> Size:
    if size < limits.MIB:
        raise ValueError("must be at least 1M")
    return size


def _bucket_url(url: str) -> str | None:
    if url and not re.fullmatch(r"s3://[\w.-]{3,63}(/[\w./=-]{0,500})?", url, re.ASCII):
        raise ValueError("expected s3://BUCKET or s3://BUCKET/PREFIX")
    return url or None  # Compose passes an empty variable for one that is not set.


def _http_url(url: str) -> str | None:
    if url and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", url, re.ASCII):
        raise ValueError("expected an address such as https://s3.example.com:9000")
    return url or None


def _split_at_colons(paths: object) -> object:
    return [path for path in paths.split(":") if path] if isinstance(paths, str) else paths


def _split_at_commas(names: object) -> object:
    return names.replace(",", " ").split() if isinstance(names, str) else names


def _not_the_root(path: str) -> str:
    if os.path.realpath(path) == "/":
        raise ValueError("cannot be /, which holds everything that a job could run")
    return path


def _cgroup_setting(text: str) -> str:
    if text in ("auto", "off") or (text.startswith("/") and ".." not in text.split("/")):
        return text
    raise ValueError("expected auto, off, or a path as in /proc/self/cgroup")


_Folders = Annotated[
    list[Annotated[Folder, AfterValidator(_not_the_root)]],
    NoDecode,
    BeforeValidator(_split_at_colons),
]


class Settings(BaseSettings):
    """The settings in the home's `volery.toml`. A `VOLERY_*` variable overrides each."""

    model_config = SettingsConfigDict(env_prefix="VOLERY_", extra="forbid", frozen=True)

    # Read by schedulers, which pass the times on to detectors and agents.
    heartbeat: Span = timedelta(seconds=1)
    failed_after: Span = timedelta(seconds=5)
    max_grace: Span = timedelta(minutes=5)
    max_outage: Duration = timedelta(hours=1)
    policy: str = "default"
    age_step: Span = timedelta(hours=1)
    usage_half_life: Span = timedelta(days=1)
    shares: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = Field(
        default_factory=dict
    )
    pools: dict[Identifier, PoolSettings] = Field(default_factory=dict, max_length=limits.POOLS)
    keep_jobs: Span | None = None
    keep_jobs_count: Annotated[int, Field(ge=1)] = 100_000
    changes_size: Annotated[Bytes, AfterValidator(_at_least_a_mebibyte)] = Size(32 * limits.MIB)
    audit_size: Annotated[Bytes, AfterValidator(_at_least_a_mebibyte)] = Size(16 * limits.MIB)
    forget_nodes: Duration = timedelta(days=1)
    move_after: Duration = timedelta(minutes=1)
    snapshot_after: Bytes = Size(4 * limits.MIB)

    # Read by stores.
    keep_output: Span | None = None
    output_store_size: Annotated[Bytes, AfterValidator(_at_least_a_mebibyte)] = Size(limits.GIB)
    keep_files: Span | None = None
    file_store: Annotated[str, AfterValidator(_bucket_url)] | None = None
    file_store_endpoint: Annotated[str, AfterValidator(_http_url)] | None = None
    file_store_size: Annotated[Bytes, AfterValidator(_at_least_a_mebibyte)] = Size(20 * limits.GIB)
    file_quota: Bytes = Size(10 * limits.GIB)

    # Read by agents.
    output_limit: Bytes = Size(limits.OUTPUT_BYTES)
    cache_size: Bytes | None = None
    abandon_after: Duration = timedelta(minutes=1)
    drain_last_agent: bool = True
    node_health_command: str | None = None
    node_health_interval: Span = timedelta(seconds=5)
    min_free_disk: Bytes = Size(256 * limits.MIB)
    overload_at: Annotated[float, Field(ge=0)] = 2.0
    run_as: Literal["auto", "submitter", "agent"] = "auto"
    min_uid: Annotated[int, Field(ge=0)] = 1000
    guest_uid: Annotated[int, Field(ge=1000, le=2_100_000_000)] = 2_000_000_000
    work_dir: Folder = "/var/tmp"
    hide: _Folders = Field(default_factory=list)
    clean: _Folders = Field(default_factory=list)
    trust_users: bool = False
    data_account: Annotated[int, Field(ge=1, le=2_100_000_000)] | None = None
    data_dirs: _Folders = Field(default_factory=list)
    cgroup: Annotated[str, AfterValidator(_cgroup_setting)] = "auto"
    processes_per_cpu: Annotated[int, Field(ge=16)] = 4096
    images: bool = True
    insecure_registries: Annotated[list[Name], NoDecode, BeforeValidator(_split_at_commas)] = []
    registry_wait: Duration = timedelta(minutes=1)
    cdi_dirs: _Folders = ["/etc/cdi", "/var/run/cdi"]

    @classmethod
    def load(cls, home: Path) -> Self:
        path = home / "volery.toml"
        try:
            written = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
            return cls(**written)
        except ValidationError as error:
            raise VoleryError.from_validation(error, f"{path} or a VOLERY_ variable") from None
        except SettingsError as error:
            named = [
                f"VOLERY_{name.upper()}" for name in cls.model_fields if f'"{name}"' in str(error)
            ]
            raise VoleryError(
                "invalid", f"{', '.join(named)} is not JSON: {error.__cause__}"
            ) from None
        except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
            raise VoleryError("invalid", f"{path} is not TOML in UTF-8: {error}") from None

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return sources["env_settings"], sources["init_settings"]  # Variables override the file.

    @model_validator(mode="after")
    def _check_timeouts(self) -> Self:
        if self.failed_after < 3 * self.heartbeat:
            raise ValueError("failed_after: must be at least three heartbeats")
        if self.max_grace < self.failed_after:
            raise ValueError("max_grace: must be at least failed_after")
        return self

    @model_validator(mode="before")
    @classmethod
    def _larger_with_a_bucket(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Raise the default sizes, which were chosen for the bus's disk."""
        return (
            {"file_store_size": "2T", "file_quota": "500G", **given}
            if given.get("file_store")
            else given
        )

    @property
    def bucket(self) -> "BucketSettings | None":
        from volery_services.store.bucket import BucketSettings

        return (
            BucketSettings(self.file_store, self.file_store_endpoint) if self.file_store else None
        )

    @property
    def timing(self) -> Timing:
        return Timing(
            heartbeat_s=self.heartbeat.total_seconds(),
            failed_after_s=self.failed_after.total_seconds(),
            max_grace_s=self.max_grace.total_seconds(),
        )


def data_variable(data_set: str) -> str:
    """Return the environment variable in which tasks find the path of this data set."""
    return "VOLERY_DATA_" + re.sub("[^A-Z0-9]", "_", data_set.upper())


def _resolve_data_paths(data: dict[str, str | None]) -> dict[str, str | None]:
    owners: dict[str, str] = {}
    for name, path in data.items():
        if path is None:
            continue
        if not os.path.exists(os.path.expanduser(path)):
            raise ValueError(f"{name} is said to be at {path!r}, which does not exist")
        if (other := owners.setdefault(data_variable(name), name)) != name:
            raise ValueError(f"{other} and {name} would both be in {data_variable(name)}")
    return {name: path and os.path.abspath(os.path.expanduser(path)) for name, path in data.items()}


class NodeOptions(Request):
    """The flags that describe a node. A size that is None is taken from the machine."""

    name: Name | None = None
    host: Name | None = None
    cpus: Cpus | None = None
    memory: Bytes | None = None
    gpus: Gpus | None = None
    disk: Bytes | None = None
    bandwidth: Bandwidth | None = None
    resource: Counters = Field(default_factory=dict)
    label: Labels = Field(default_factory=dict)
    data: Annotated[dict[Name, Text | None], AfterValidator(_resolve_data_paths)] = Field(
        default_factory=dict, max_length=limits.LABELS
    )
    """The data sets that the node holds, each with its path if it has one."""
    pool: Identifier = DEFAULT_POOL
    team: Identifier | None = None
    lend: bool = False
    address: Name | None = None
    probe_port: int = 0
    evict_on_exit: bool = False
    drain_on_exit: Duration | None = None

    @model_validator(mode="after")
    def _check_lend(self) -> Self:
        if self.lend and not self.team:
            raise ValueError("lend: needs team too")
        return self
