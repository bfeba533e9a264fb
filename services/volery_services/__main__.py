"""The entry point of `volery`. It tunes Python first, since most commands only import and exit."""

import atexit
import gc

from volery.runtime.processes import collect_rarely
from volery_services.cli.encoding import use_utf8


def main() -> None:
    use_utf8()
    collect_rarely()
    atexit.register(gc.freeze)  # This skips a last scan of all imported objects for cycles.
    from volery_services.cli.main import run

    run()


if __name__ == "__main__":
    main()
