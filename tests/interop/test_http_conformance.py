"""The scenarios of the MCP conformance suite that need none of its fixture tools, resources or prompts."""

import json
import os

import pytest

from harness.reference import TOOLS
from harness.shared import URL, start_http

SUITE = TOOLS / "node_modules/@modelcontextprotocol/conformance/dist/index.js"
BOTH = ["tools-list", "server-sse-multiple-streams", "dns-rebinding-protection"]
SCENARIOS = {
    "2025-11-25": [*BOTH, "server-initialize", "server-session-lifecycle", "ping"],
    "2026-07-28": [*BOTH, "http-header-validation", "server-stateless"],
}
# These checks call tools that only the suite's own server has.
NEED_FIXTURES = {
    "server-stateless": [
        "sep-2575-server-rejects-undeclared-capability",
        "sep-2575-missing-capability-http-400",
        "sep-2575-http-server-no-independent-requests-on-stream",
        "sep-2575-server-no-log-without-loglevel",
        "sep-2575-server-sends-tools-list-changed-on-subscription",
    ]
}


@pytest.fixture(scope="module")
def host(binary, module_network):
    host = module_network.host()
    start_http(host, binary, "--demo")
    return host


@pytest.mark.parametrize(("era", "scenario"), [(era, name) for era, names in SCENARIOS.items() for name in names])
def test_conformance(host, tmp_path, era, scenario):
    expected = tmp_path / "expected.yaml"
    expected.write_text(f"server: {[f'{scenario}:{check}' for check in NEED_FIXTURES.get(scenario, [])]}")
    flags = ["--scenario", scenario, "--spec-version", era, "--expected-failures", expected, "--output-dir", tmp_path]
    done = host.run(os.environ["NEW_NODE"], SUITE, "server", "--url", URL, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = tmp_path.glob("*/checks.json")
    assert any(check["status"] == "SUCCESS" for check in json.loads(report.read_text()))
