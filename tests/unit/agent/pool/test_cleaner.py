import contextlib

import pytest

from volery_services.agent.isolation.tenancy import IsolationSettings, WorkFolders
from volery_services.agent.pool import helper_commands
from volery_services.agent.pool.cleaner import Cleaner
from volery_services.agent.pool.keeper_handle import KeeperHandle


@pytest.mark.parametrize(
    ("start", "has_named_results", "stays"),
    [
        ("cleaned/project", True, True),
        ("cleaned/project", False, False),
        ("cleaned/keeper/scratch", True, False),
        ("elsewhere", True, False),
    ],
)
def test_an_exited_rank_holds_off_cleaning_only_for_named_results_in_a_cleaned_folder(
    tmp_path, start, has_named_results, stays
):
    isolation = IsolationSettings(cleaned=(str(tmp_path / "cleaned"),))
    keeper = KeeperHandle(tmp_path / "cleaned/keeper", "ann")
    keeper.spec = helper_commands.launch_spec(["true"], str(tmp_path / start), {}, 1)
    with contextlib.closing(Cleaner(WorkFolders(tmp_path, isolation))) as cleaner:
        cleaner.adopt(keeper)
        cleaner.on_exit(keeper, has_named_results)

        assert (keeper in cleaner._running) == stays
