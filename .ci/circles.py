#!/usr/bin/env python3
"""Fails if the top-level modules of any crate import one another in a circle.

The compiler keeps the crates in layers, but allows circles within one. This reads the source as text. It counts each
path that reaches the crate's root, by `crate::` or by `super::`, and leaves out comments and test modules.
"""

import graphlib
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOKEN = re.compile(r"\w+|::|\S")
COMMENT = re.compile(r"(?:^|\s)//.*")
# rustfmt puts the brace that closes a top-level module in the first column.
TEST_MODULE = re.compile(r"^#\[cfg\((?:all\()?test\b.*\n(?:pub\S* )?mod \w+ \{$[\s\S]*?^\}", re.MULTILINE)
REEXPORT = re.compile(r"^(?:pub\S* )?use (?:crate::|self::)?(\w+)::([^;]+);", re.MULTILINE)


def read_code(file: Path) -> str:
    return TEST_MODULE.sub("", COMMENT.sub("", file.read_text(encoding="utf-8")))


def first_names(tokens: list[str], start: int) -> Iterator[str]:
    """Yields the first name of the path at `start`, or that of each path in a group such as `{a::b, c}`."""
    if tokens[start] != "{":
        yield tokens[start]
        return
    depth = 0
    for index in range(start, len(tokens)):
        if tokens[index] == "{":
            depth += 1
        elif tokens[index] == "}":
            depth -= 1
        if depth == 0:
            return
        if depth == 1 and tokens[index] in ("{", ","):
            yield tokens[index + 1]


def names_from_root(code: str, depth: int) -> Iterator[str]:
    """Yields the names that a module, `depth` levels below the root, takes from the root."""
    tokens = TOKEN.findall(code)
    for prefix in (["crate", "::"], ["super", "::"] * depth):
        for index in range(len(tokens) - len(prefix)):
            if tokens[index : index + len(prefix)] == prefix:
                yield from first_names(tokens, index + len(prefix))


def imports(source: Path) -> dict[str, set[str]]:
    """Returns each top-level module of the crate in `source`, with the others that it imports."""
    graph: dict[str, set[str]] = {path.stem: set() for path in source.iterdir() if path.stem not in ("lib", "main")}
    homes = {module: module for module in graph}
    for module, names in REEXPORT.findall(read_code(source / "lib.rs")):
        if module in graph:
            for name in re.findall(r"\w+", names):
                homes.setdefault(name, module)
    for file in source.rglob("*.rs"):
        path = [part for part in file.relative_to(source).with_suffix("").parts if part != "mod"]
        if path[0] not in graph or "tests" in path:
            continue
        for name in names_from_root(read_code(file), len(path)):
            if name in homes and homes[name] != path[0]:
                graph[path[0]].add(homes[name])
    return graph


def main() -> int:
    workspace = tomllib.loads((ROOT / "Cargo.toml").read_text(encoding="utf-8"))["workspace"]
    status = 0
    for crate in [".", *workspace["members"]]:
        source = Path(crate, "src")
        try:
            graphlib.TopologicalSorter(imports(ROOT / source)).prepare()
        except graphlib.CycleError as error:
            circle = " imports ".join(reversed(error.args[1]))
            print(f"{source}: {circle}. Move what they share into the lowest of them.", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
