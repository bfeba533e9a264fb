"""Whose jobs a node may take, given how well it keeps users apart."""

from volery_services.scheduler.nodes import Node
from volery_services.scheduler.state import State


def describe(state: State, node: Node) -> str:
    return "any users, side by side"
