"""What the interop suite and the benchmark share: private networks, mock devices and a bare MCP client."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

# Only a failing test waits this long, so it can be generous enough for a loaded machine.
PATIENCE = 45.0


def clean_env(folder: Path, **settings: str) -> dict[str, str]:
    """The environment for one process: no inherited BMAHS_* variable, and its own state and configuration."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BMAHS_")}
    private = {f"XDG_{kind}_HOME": str(folder / kind.lower()) for kind in ("CONFIG", "DATA", "STATE")}
    return inherited | private | settings


def until(probe: Callable[[], T | None], what: str, patience: float = PATIENCE) -> T:
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + patience
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return value
