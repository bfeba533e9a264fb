"""What is loaded at start-up, which is most of a short command's time."""

import subprocess
import sys

import pytest

import volery


def modules_loaded_by(module):
    code = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("module", ["cli.main", "agent.service"])
def test_agents_and_everyday_commands_load_neither_numpy_nor_scipy(module):
    loaded = modules_loaded_by(f"volery_services.{module}")

    assert "pydantic" in loaded
    assert not {"numpy", "scipy"} & loaded


def test_the_verb_table_loads_no_messages():
    loaded = modules_loaded_by("volery.messages.verbs")

    assert {name for name in loaded if "volery.messages." in name} == {"volery.messages.verbs"}


def test_every_public_name_loads_on_first_use():
    code = "import volery; print(*(getattr(volery, name).__name__ for name in volery.__all__))"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert [name.removeprefix("volery.") for name in names] == volery.__all__
