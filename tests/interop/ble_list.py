"""Keeps the list of supported BLE devices current. Each section belongs to the test that checks its devices."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

LIST = Path(__file__).parents[2] / "docs/ble-devices.md"


def check_section(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Asserts that the table under the heading `title` has these rows. With UPDATE_DOCS set, it writes them first."""
    lines = sorted((_line(row) for row in rows), key=str.lower)
    table = _line(columns) + "|---" * len(columns) + "|\n" + "".join(lines)
    text = LIST.read_text(encoding="utf-8")
    found = re.search(rf"^## {re.escape(title)}\n(?:[^|#\n].*\n|\n)*((?:\|.*\n)+)", text, re.MULTILINE)
    assert found, f"{LIST.name} needs a heading `## {title}` with a table under it"
    if os.environ.get("UPDATE_DOCS"):
        LIST.write_text(text[: found.start(1)] + table + text[found.end(1) :], encoding="utf-8")
    else:
        assert found[1] == table, "run this test with UPDATE_DOCS=1"


def code_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |\n"
