"""What a task requires of its nodes. Add a new placement constraint here."""

from datetime import timedelta
from typing import NamedTuple, Self

from volery.conditions import Condition
from volery.messages.features import Feature, needed_by
from volery.messages.image_names import cache_alias
from volery.messages.profile import StoredProfile
from volery.messages.stored_job import StoredJob
from volery_services.scheduler.state import resources

_MIG = "gpu.mig"
"""The label that an agent sets to `true` if its GPUs are MIG instances."""
_NO_NAMES = frozenset[str]()
"""Jobs share this, since even an empty set takes 216 bytes."""


class Requirements(NamedTuple):
    """Everything that decides where a job's tasks fit.

    The fitting code gets this value instead of the job, and the same value keys the queue's lanes
    and every cache. So no constraint can affect fitting and yet be missing from a key.
    """

    user: str
    team: str | None
    may_borrow: bool
    """Whether it may run on nodes that other teams lend, as a preemptible job may."""
    per_rank: resources.Asked
    ranks: int
    one_per_host: bool
    single_host: bool
    exclusive: bool
    pool: str | None
    labels: tuple[tuple[str, str], ...]
    conditions: tuple[Condition, ...]
    only_on: frozenset[str]
    """The names of the nodes or hosts that it may use. If there are none, it may use any."""
    excluded: frozenset[str]
    required_data: tuple[str, ...]
    preferred_data: tuple[str, ...]
    image: str | None
    """The alias of its image, which a node lists while it has that in its cache."""
    features: frozenset[Feature]
    within_us: float | None
    near: int | str | None
    anywhere: bool
    service: int | None
    """The job's id if it is a service, whose replicas are spread over the hosts."""
    avoids_overloaded: bool

    @classmethod
    def of(
        cls, job_id: int, user: str, team: str | None, spec: StoredJob, features: set[Feature]
    ) -> Self:
        """`features` are those that the job needs for what has happened to it since its submit."""
        # A job that 0.1.0 stored has been running on agents of that release, and may go on.
        if spec.named_placeholders:
            features = features | needed_by(spec)
        return cls(
            user=user,
            team=team,
            may_borrow=spec.preemptible,
            per_rank=resources.asked_by(spec),
            ranks=spec.rank_count,
            one_per_host=spec.nodes is not None,
            single_host=spec.single_host,
            exclusive=spec.exclusive,
            pool=spec.pool,
            labels=tuple(sorted(spec.require.items())),
            conditions=tuple(sorted(map(Condition.parse, spec.conditions))),
            only_on=frozenset(spec.node) if spec.node else _NO_NAMES,
            excluded=frozenset(spec.exclude) if spec.exclude else _NO_NAMES,
            required_data=spec.require_data,
            preferred_data=spec.prefer_data,
            image=spec.image and cache_alias(user, spec.image),
            features=frozenset(features),
            within_us=None if spec.within is None else spec.within / timedelta(microseconds=1),
            near=spec.near,
            anywhere=spec.anywhere,
            service=job_id if spec.service else None,
            avoids_overloaded=spec.move_when_overloaded,
        )

    def unmet_by(self, node: StoredProfile, name: str | None = None) -> str | None:
        """Return a constraint that rules the node out, as a phrase that follows "3 nodes".

        A node without a `name` is one that a pool has yet to add, so no job can have named it.
        """
        if self.only_on and not (name and {name, node.host} & self.only_on):
            return "that the job does not name"
        if self.excluded and name and {name, node.host} & self.excluded:
            return "that the job excludes"
        if self.pool and node.pool != self.pool:
            return f"outside the pool {self.pool}"
        for label, value in self.labels:
            if node.labels.get(label) != value:
                return f"without the label {label}={value}"
        for condition in self.conditions:
            if not condition.is_met_by(node.labels):
                return f"ruled out by {condition}"
        for data_set in self.required_data:
            if data_set not in node.data:
                return f"without the data set {data_set}"
        if _MIG in node.labels and self._needs_whole_gpus and node.labels[_MIG] == "true":
            return "whose GPUs are MIG instances, which cannot work together"
        if self.features and (missing := self.features.difference(node.features)):
            if node.image_problem and missing & {Feature.IMAGES, Feature.IMAGE_GPUS}:
                what = "run images" if Feature.IMAGES in missing else "pass GPUs into images"
                return f"that cannot {what}, as {node.image_problem}"
            return f"whose agent needs an upgrade for {' and '.join(sorted(missing))}"
        return None

    @property
    def special(self) -> frozenset[str]:
        """The kinds of required resources that few nodes have, such as GPUs."""
        return frozenset(kind for kind, _ in self.per_rank if resources.is_special(kind))

    @property
    def _needs_whole_gpus(self) -> bool:
        """NCCL does not work on MIG instances, and a process can use only one of them."""
        gpus = dict(self.per_rank).get(resources.GPUS, 0) * self.ranks
        return gpus > 1 and (_MIG, "true") not in self.labels

    @property
    def is_simple(self) -> bool:
        """Whether any one node with room will do, so that no search among hosts is needed."""
        return self.ranks == 1 and not self.exclusive and self.near is None
