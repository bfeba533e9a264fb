"""Every Python in a task imports a copy of this as `sitecustomize`, so that it prints line by line.

Python buffers what it writes to a pipe, and loses that when it is killed. `PYTHONUNBUFFERED` would
be simpler, but with it a large write is cut short without an error if the task is paused meanwhile,
and lines from several processes get mixed. Any release of Python must be able to run it.
"""

import os
import stat
import sys

try:  # The task's own output is the pipe that its first process, the session's leader, writes to.
    _ours, _tasks = os.fstat(1), os.stat("/proc/" + str(os.getsid(0)) + "/fd/1")
    if stat.S_ISFIFO(_ours.st_mode) and os.path.samestat(_ours, _tasks):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
except (OSError, AttributeError):
    pass

if __name__ == "sitecustomize":  # Also import the `sitecustomize` that this one shadows.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if os.path.isdir("/.volery/python"):  # An image need not have Volery to commit a checkpoint.
        sys.path.append("/.volery/python")
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _error:
        if __name__ not in str(_error):
            raise
    finally:
        sys.modules.setdefault(__name__, _this)
