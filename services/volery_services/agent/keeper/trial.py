"""Runs a shell script in a container as a keeper would, for `images.trial`."""

import json
import os
import sys

from volery_services.agent.keeper import rights
from volery_services.agent.keeper.container import Container


def main(arguments: str) -> None:
    plan, ids, script = json.loads(arguments)
    try:
        rights.drop_in_process(ids, None)
        Container(plan).make()
        os.execv("/bin/sh", ["sh", "-c", script])
    except OSError as error:
        sys.exit(error.strerror)
