"""Lists the generated files, each with its text."""

import json
from pathlib import Path

from scripts.reference import bus_page, bus_schema, job_file, limits_page, openapi

DOCS = Path(__file__).parents[2] / "docs"


OPENAPI = "../services/volery_services/dashboard/web/static/api/v1/openapi.json"
"""It repeats bus.schema.json, in which changes are reviewed, so it takes one line."""


def contents() -> dict[str, str]:
    bus = bus_schema.schema()
    return {
        "bus.schema.json": format_json(bus) + "\n",
        "bus-reference.md": bus_page.page(bus),
        "job-file.schema.json": format_json(job_file.schema()) + "\n",
        OPENAPI: json.dumps(openapi.document(bus), separators=(",", ":")) + "\n",
        "limits.md": limits_page.page(),
    }


def format_json(value: object, indent: str = "") -> str:
    """Format JSON with one line for each field, so that changing a field changes one line."""
    if not (isinstance(value, dict) and value) or "$ref" in value:
        return json.dumps(value)
    inner, lines = indent + "  ", []
    for key, item in value.items():
        if key == "properties" and item:
            fields = (f"{inner}  {json.dumps(name)}: {json.dumps(of)}" for name, of in item.items())
            lines.append(f'{inner}"properties": {{\n' + ",\n".join(fields) + f"\n{inner}}}")
        else:
            lines.append(f"{inner}{json.dumps(key)}: {format_json(item, inner)}")
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
