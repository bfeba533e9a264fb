"""The `volery` command. Most runs of it are little more than their imports and their exit."""

import atexit
import gc

from volery.runtime.garbage import collect_rarely
from volery_services.cli.encoding import use_utf8


def main() -> None:
    use_utf8()
    collect_rarely()
    atexit.register(gc.freeze)  # Or all that was imported would be searched for cycles once more.
    from volery_services.cli.main import run

    run()


if __name__ == "__main__":
    main()
