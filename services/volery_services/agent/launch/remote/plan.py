"""What both ends need to know, from the `Gang` that the agent wrote for the rank."""

import json
from pathlib import Path
from typing import NamedTuple, Self


class Plan(NamedTuple):
    address: str
    port: int
    ports: dict[str, int]
    """By address, that of the lowest rank there."""
    secret: str
    patience_s: float

    @classmethod
    def read(cls, gang_file: str) -> Self:
        gang = json.loads(Path(gang_file).read_bytes())
        places = [(address, port) for _node, _host, address, port in gang["peers"]]
        address, port = places[gang["rank"]]
        return cls(address, port, dict(reversed(places)), gang["secret"], gang["grace_s"])
