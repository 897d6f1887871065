"""PyPI's bmahs-mcp-gateway 1.4.0: the Python gateway, and the example devices of its source distribution."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import until
from harness.network import Host

TOOLS = Path(os.environ["INTEROP_TOOLS"])
PYTHON_GATEWAY = TOOLS / "venv/bin/bmahs-mcp"

# The demo devices have no flag that turns multicast off, so this moves it to a port where nobody listens.
OFF_THE_GROUP = """
import runpy, sys, bmahs_mcp.protocol
bmahs_mcp.protocol.DISCOVERY_PORT += 1
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass(frozen=True)
class Example:
    program: str
    id: str
    name: str
    port: int
    protocol: str = "bmahs/1.2"
    occupancy: str = "last-wins"

    @property
    def has_mdns(self) -> bool:
        return self.program != "sdk_light"

    def start(self, host: Host, *, multicast: bool = True, mdns: bool = True) -> subprocess.Popen[bytes]:
        python = [sys.executable]
        flags = ["--id", self.id, "--name", self.name, "--port", str(self.port)]
        if self.program == "sdk_light":
            flags += [] if multicast else ["--no-discovery"]
        else:
            python += [] if multicast else ["-c", OFF_THE_GROUP]
            flags += ["--protocol", self.protocol, "--occupancy", self.occupancy]
            flags += [] if mdns else ["--no-bonjour"]
        script = TOOLS / f"sdist/examples/{self.program}.py"
        return host.start(*python, script, *flags, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


EXAMPLES = [
    Example("demo_light", "light-12", "客厅灯", 9601),
    Example("demo_light", "light-11-held", "书房灯", 9602, "bmahs/1.1", "exclusive"),
    Example("demo_switch", "switch-10", "走廊开关", 9603, "bmahs/1.0", "exclusive"),
    Example("demo_switch", "switch-12-held", "车库开关", 9604, "bmahs/1.2", "exclusive"),
    Example("sdk_light", "sdk-light", "台灯", 9605),
    Example("demo_light", "light-10", "卧室灯", 9606, "bmahs/1.0", "exclusive"),
    Example("demo_light", "light-11", "厨房灯", 9607, "bmahs/1.1"),
    Example("demo_light", "light-12-held", "阳台灯", 9608, "bmahs/1.2", "exclusive"),
    Example("demo_switch", "switch-11", "浴室开关", 9609, "bmahs/1.1"),
    Example("demo_switch", "switch-11-held", "花园开关", 9610, "bmahs/1.1", "exclusive"),
    Example("demo_switch", "switch-12", "门厅开关", 9611),
]


def start_examples(host: Host, examples: Sequence[Example], *, multicast: bool = True, mdns: bool = True) -> None:
    for example in examples:
        example.start(host, multicast=multicast, mdns=mdns)
    for example in examples:
        until(partial(host.listens_on, example.port), f"{example.id} to listen")
