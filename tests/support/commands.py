"""Runs `volery` commands inside the test's process, which saves their start-up time."""

import os
from unittest import mock

import pytest
import typer

from volery import VoleryError
from volery_services.cli.main import app

_COMMAND = typer.main.get_command(app)


def volery(home, *arguments, **env):
    with mock.patch.dict(os.environ, VOLERY_HOME=str(home), **env):
        _COMMAND.main([*map(str, arguments)], "volery", standalone_mode=False)


def complaint(home, *arguments, **env):
    with pytest.raises(VoleryError) as raised:
        volery(home, *arguments, **env)
    return raised.value.message
