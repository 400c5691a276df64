"""Writes the docs' tables and plots from benchmarks/results."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"


def save(stored: dict, path: Path) -> None:
    """A row to a line, with four digits to a figure."""
    rounded = json.loads(json.dumps(stored), parse_float=lambda text: float(f"{float(text):.4g}"))
    rows = ",\n  ".join(map(json.dumps, rounded.pop("rows")))
    path.write_text(f'{json.dumps(rounded)[:-1]}, "rows": [\n  {rows}\n]}}\n')


def tables(stored: dict) -> str:
    return ""
