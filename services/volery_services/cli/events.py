"""The command that follows the bus."""

import typer

app = typer.Typer()
