"""`volery doctor`, which checks this machine and its cluster. Start with `checks`."""

import asyncio

import typer

from volery.transport.home import find_home
from volery_services.cli.admin.cluster import NodeAddress, NodeName, ProbePort
from volery_services.cli.terminal import JsonFlag, print_json, print_table

app = typer.Typer()


@app.command()
def doctor(
    name: NodeName = None,
    address: NodeAddress = None,
    probe_port: ProbePort = 0,
    json: JsonFlag = False,
) -> None:
    """Check the bus, credentials, clocks, probe port and cgroups, and say what to fix.

    On a node, give the same flags as to `serve agent`. It changes nothing, and exits 1 if it finds
    a problem. Warnings do not count.
    """
    from volery_services.cli.admin.doctor.checks import ProbeFlags, run_checks

    results = asyncio.run(run_checks(find_home(), ProbeFlags(name, address, probe_port)))
    if json:
        print_json(results)
    else:
        rows: list[tuple[str, str, str]] = []
        for result in results:
            rows.append((result.verdict, result.check, result.text))
            if result.fix:
                rows.append(("", "", f"fix: {result.fix}"))
        print_table((), rows)
    raise typer.Exit(any(result.verdict == "problem" for result in results))
