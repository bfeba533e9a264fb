"""Reports why an exited task's files are not stored yet, and decides if they may keep waiting."""

import shutil
from dataclasses import dataclass

from volery.runtime import clock
from volery_services.agent.core.lifecycle import RankLifecycle
from volery_services.agent.files.saving import as_detail
from volery_services.agent.pool.keeper_handle import KeeperHandle
from volery_services.agent.runner.context import NodeContext


@dataclass
class WaitingFiles:
    node: NodeContext
    lifecycle: RankLifecycle
    keeper: KeeperHandle
    key: str
    has_waited: bool = False

    @property
    def is_evicted(self) -> bool:
        return self.node.core.is_evicting

    def report(self, why: str, *, has_results: bool = False) -> None:
        self.lifecycle.on_waiting(self.key, as_detail(why), clock.now(), has_results=has_results)

    def may_wait_for_room(self) -> bool:
        """Return False if the task cannot complete anyway, or if other work would pay for the wait.

        Free disk counts only at the start, so that another job's use of it cannot end a wait.
        """
        node = self.node
        if node.pool.cleaner.blocks_other_users(self.keeper) or not node.core.may_wait(self.key):
            return False
        free = shutil.disk_usage(self.keeper.folder).free
        self.has_waited = self.has_waited or free >= 2 * node.settings.min_free_disk
        return self.has_waited
