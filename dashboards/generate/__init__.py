"""Builds the JSON in `dashboards/grafana/json`. After a change, run `python -m dashboards.generate`."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.generate import fleet, run

FOLDER = Path(__file__).parents[1] / "grafana" / "json"


def documents() -> dict[Path, str]:
    return {FOLDER / "fleet.json": _as_json(fleet.build()), FOLDER / "run.json": _as_json(run.build())}


def _as_json(board: Dashboard) -> str:
    document = json.loads(JSONEncoder().encode(board))
    # The SDK always sets the one placement there is, which tucks a link or an annotation away in a menu.
    for control in [*document.get("links", []), *document["annotations"].get("list", [])]:
        del control["placement"]
    return json.dumps(document, sort_keys=True, indent=2) + "\n"
