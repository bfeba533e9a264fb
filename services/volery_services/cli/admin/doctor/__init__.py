"""`volery doctor`: checks this machine and its cluster, and says what to fix."""

import asyncio
from typing import Annotated

import typer

from volery.transport.home import find_home
from volery_services.cli.terminal import JsonFlag, print_json, print_table

app = typer.Typer()


@app.command()
def doctor(
    name: Annotated[
        str | None, typer.Option(envvar="VOLERY_AGENT_NAME", help="As for `serve agent`.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(envvar="VOLERY_AGENT_ADDRESS", help="As for `serve agent`.")
    ] = None,
    probe_port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, envvar="VOLERY_AGENT_PROBE_PORT", help="As for `serve agent`."
        ),
    ] = 0,
    json: JsonFlag = False,
) -> None:
    """Check the bus, credentials, clocks, probe port and cgroups, and say what to fix.

    It changes nothing, and exits 1 if it finds a problem. A warning is not one.
    """
    from volery_services.cli.admin.doctor.examination import examine
    from volery_services.cli.admin.doctor.machine import Prober

    findings = asyncio.run(examine(find_home(), Prober(name, address, probe_port)))
    if json:
        print_json(findings)
    else:
        rows: list[tuple[str, str, str]] = []
        for finding in findings:
            rows.append((finding.verdict, finding.check, finding.text))
            if finding.fix:
                rows.append(("", "", f"fix: {finding.fix}"))
        print_table((), rows)
    raise typer.Exit(any(finding.verdict == "problem" for finding in findings))
