"""The commands that a task runs."""

import typer

from volery import task

app = typer.Typer()


@app.command()
def checkpoint() -> None:
    """Inside a task: commit $VOLERY_CHECKPOINT_DIR, for its next attempt to start with."""
    task.checkpoint()
