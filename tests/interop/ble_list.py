"""Keeps the list of supported BLE devices current. Each section belongs to the test that checks its devices."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

LIST = Path(__file__).parents[2] / "docs/ble-devices.md"


class Entry(NamedTuple):
    """A model, the names of its readings and operations, and what it was checked against."""

    model: str
    names: set[str]
    check: str


def check_section(title: str, entries: Iterable[Entry]) -> None:
    """Asserts that the list under the heading `title` has these entries. With UPDATE_DOCS set, it writes them first."""
    makers: dict[tuple[str, str], dict[str, set[str]]] = {}
    for model, names, check in sorted(entries, key=lambda entry: entry.model.lower()):
        maker = model.split()[0].rstrip("0123456789")
        makers.setdefault((maker, check), {}).setdefault(model, set()).update(names)
    wanted = "".join(_item(maker, check, models) for (maker, check), models in makers.items())

    text = LIST.read_text(encoding="utf-8")
    found = re.search(rf"^## {re.escape(title)}\n(?:[^-#\n].*\n|\n)*((?: *- .*\n)+)", text, re.MULTILINE)
    assert found, f"{LIST.name} needs a heading `## {title}` with a list under it"
    if os.environ.get("UPDATE_DOCS"):
        LIST.write_text(text[: found.start(1)] + wanted + text[found.end(1) :], encoding="utf-8")
    else:
        assert found[1] == wanted, "run this test with UPDATE_DOCS=1"


def _item(maker: str, check: str, models: dict[str, set[str]]) -> str:
    """Returns a line with what all of a maker's models have, and a line for each set of models that add more."""
    maker = _shared_words(list(models)) or maker
    shared = set.intersection(*models.values())
    groups: dict[frozenset[str], list[str]] = {}
    for model, names in models.items():
        groups.setdefault(frozenset(names - shared), []).append(model.removeprefix(f"{maker} "))

    plain = groups.pop(frozenset(), [])
    if not groups:
        return _line(f"- **{_join(maker, plain)}** ({check})", shared)
    item = _line(f"- **{maker}** ({check})", shared)
    if plain:
        item += _line(f"  - {', '.join(plain)}", [])
    for further, members in groups.items():
        item += _line(f"  - {', '.join(members)}", further)
    return item


def _shared_words(models: Sequence[str]) -> str:
    """Returns the words that all of these names start with, short of a whole name."""
    words = []
    for column in zip(*(model.split()[:-1] for model in models), strict=False):
        if len(set(column)) > 1:
            break
        words.append(column[0])
    return " ".join(words)


def _join(maker: str, models: Sequence[str]) -> str:
    text = ", ".join(models)
    return text if text.startswith(maker) else f"{maker} {text}"


def _line(start: str, names: Iterable[str]) -> str:
    """Returns a line that ends with the names. Operations come last, and a numbered series is one word."""
    series: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (name.endswith("()"), name)):
        series.setdefault(re.sub(r"_\d$", "_", name), []).append(name)
    words = [f"`{run[0]}…{run[-1][-1]}`" if len(run) > 1 else f"`{run[0]}`" for run in series.values()]
    return f"{start}: {', '.join(words)}\n" if words else f"{start}\n"
