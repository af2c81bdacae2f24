"""Renders the report's data, style sheets and scripts as one self-contained HTML page."""

import json
import re
from pathlib import Path

from charrnn.report.json_values import Json

ASSET_DIRECTORY = Path(__file__).parent / "assets"


def render_page(report_data: Json) -> str:
    """Return the HTML page. Each section of `report_data` has two files in `assets/sections`."""
    # User text enters the page only as JSON, with "<" escaped so that it cannot close the script.
    serialized = json.dumps(report_data, separators=(",", ":"), allow_nan=False)
    stems = [f"sections/{name}" for name in report_data["sections"]]
    substitutions = {
        "data": serialized.replace("<", "\\u003c"),
        "sections": "".join(_read_asset(f"{stem}.html") for stem in stems),
        "scripts": "".join(f"<script>{_read_asset(stem + '.js')}</script>\n" for stem in stems),
    }
    return re.sub(
        r"\{\{ (\S+) \}\}",
        lambda match: substitutions.get(match[1]) or _read_asset(match[1]),
        _read_asset("page.html"),
    )


def _read_asset(name: str) -> str:
    return (ASSET_DIRECTORY / name).read_text("utf-8")
