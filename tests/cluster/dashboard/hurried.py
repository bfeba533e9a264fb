"""Runs a `volery` command line with shorter alert delays and a shorter stall limit.

The scheduler's loop also hangs while there is a file `stall` in the home.
"""

import asyncio
import os
import sys
from pathlib import Path

from volery.runtime import service_health
from volery_services.__main__ import main
from volery_services.dashboard.monitor import alerting
from volery_services.scheduler.shell.term import Term

STALL_S = 6


async def _rest(term, as_usual=Term._rest):
    await as_usual(term)
    while os.access(Path(os.environ["VOLERY_HOME"], "stall"), os.F_OK):  # noqa: ASYNC110
        await asyncio.sleep(0.1)


if __name__ == "__main__":
    alerting.DELAYS.update(dict.fromkeys(alerting.DELAYS, alerting.Delays(0, 0)))
    service_health.STALL_S = STALL_S
    Term._rest = _rest
    del sys.argv[: sys.argv.index("volery_services")]
    main()
