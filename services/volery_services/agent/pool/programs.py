"""Starts the agent's small programs, which need nothing but the standard library."""

import sys
from pathlib import Path

import volery_services

_PACKAGES = str(Path(volery_services.__file__).parent.parent)


def bare_python(module: str) -> list[str]:
    """The command that calls the module's `main` with the arguments that follow it."""
    start = (
        "import sys; sys.path.append(sys.argv[1]); "
        f"from volery_services.agent.{module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", start, _PACKAGES]
