"""The shared gateway with the official SDKs: tokens, OAuth, `connect`, and TLS across a cable."""

import datetime
import ipaddress
import json
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from mcp import Client, StdioServerParameters
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from harness import PATIENCE
from harness.shared import ORIGIN, PORT, URL, start_http

ERAS = {"legacy": "2025-11-25", "auto": "2026-07-28"}


@pytest.fixture
def host(network):
    return network.host()


@pytest.fixture
def state(tmp_path):
    return {"BMAHS_STATE_DIR": str(tmp_path / "state")}


@pytest.fixture
def token(binary, host, state):
    """A named token that may do anything but switch off."""
    return host.run(binary, "token", "add", "ada", "--deny", "off", env=state).stdout.strip()


@asynccontextmanager
async def over_http(mode, **options):
    async with (
        httpx2.AsyncClient(timeout=PATIENCE, trust_env=False, **options) as http,
        Client(streamable_http_client(URL, http_client=http), mode=mode, read_timeout_seconds=PATIENCE) as sdk,
    ):
        yield sdk


def operate(host, mode, open_client):
    """Uses the demo house with the rights of `token`, and returns the agent id that held its lock."""

    async def call(sdk, tool, **arguments):
        body = json.loads((await sdk.call_tool(tool, arguments)).content[0].text)
        assert body["ok"], body
        return body

    async def run():
        async with open_client() as sdk:
            assert sdk.protocol_version == ERAS[mode]
            tools = {tool.name for tool in (await sdk.list_tools()).tools}
            assert "demo-light__on" in tools and "demo-light__off" not in tools
            assert (await call(sdk, "demo-light__brightness", level=42))["level"] == 42
            await call(sdk, "demo-lock__lock")
            return (await call(sdk, "bmahs_read", device="demo-lock", action="who"))["holder"]

    return host.inside(lambda: anyio.run(run))


@pytest.mark.parametrize("mode", ERAS)
def test_the_python_sdk_works_with_a_token(binary, host, state, token, mode, caplog):
    start_http(host, binary, "--demo", env=state)
    holder = operate(host, mode, lambda: over_http(mode, headers={"Authorization": f"Bearer {token}"}))
    assert holder.endswith("--ada")
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.mark.parametrize("mode", ERAS)
def test_the_python_sdk_works_through_connect(binary, host, state, token, mode):
    start_http(host, binary, "--demo", env=state)
    env = host.env({"BMAHS_GATEWAY_TOKEN": token})
    server = StdioServerParameters(command=str(binary), args=["connect", URL], env=env)
    assert "--ada--connect-" in operate(host, mode, lambda: Client(server, mode=mode, read_timeout_seconds=PATIENCE))


@pytest.mark.parametrize("mode", ERAS)
def test_the_python_sdk_completes_the_oauth_flow(binary, host, state, token, mode):
    start_http(host, binary, "--demo", "--oauth", ORIGIN, env=state)
    pages = []

    def plain(**options):
        return httpx2.AsyncClient(timeout=PATIENCE, trust_env=False, **options)

    async def approve(url):
        async with plain(follow_redirects=True) as browser:
            page = await browser.get(url)
            pages.append(page.text)
            (await browser.post(page.url, data={"token": token}, headers={"Origin": ORIGIN})).raise_for_status()

    @asynccontextmanager
    async def signed_in():
        async with anyio.create_task_group() as person:

            async def open_url(url):
                person.start_soon(approve, url)

            auth = BrowserAuth("Kitchen Notes", open_url=open_url, http_client_factory=plain)
            async with over_http(mode, auth=auth) as sdk:
                yield sdk

    assert "--ada.kitchen-notes-" in operate(host, mode, signed_in)
    assert len(pages) == 1 and "Kitchen Notes" in pages[0]


def test_the_typescript_sdk_works_with_a_token(binary, host, state, token):
    start_http(host, binary, "--demo", env=state)
    script = Path(__file__).with_name("http_client.mjs")
    done = host.run("node", script, URL, token)
    assert done.returncode == 0, done
    seen = json.loads(done.stdout)
    assert seen["result"]["level"] == 42 and "demo-light__on" in seen["tools"]
    refused = host.run("node", script, URL, "wrong")
    assert refused.returncode != 0 and "unauthorized" in refused.stderr


def self_signed(folder, address):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gateway")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert.pem", folder / "key.pem"


def test_another_machine_gets_in_over_tls_only_if_it_trusts_the_certificate(binary, near, far, tmp_path):
    cert, key = self_signed(tmp_path, near.address)
    start_http(near, binary, "--demo", "--host", "0.0.0.0", "--token", "sesame", "--tls-cert", cert, "--tls-key", key)
    command = [binary, "ctl", "demo-light", "on", "--gateway", f"https://{near.address}:{PORT}", "--token", "sesame"]
    assert json.loads(far.run(*command, env={"BMAHS_GATEWAY_CA": str(cert)}).stdout)["on"] is True
    distrusted = far.run(*command)
    assert distrusted.returncode == 1 and "BMAHS_GATEWAY_CA" in distrusted.stdout + distrusted.stderr
    # Another user's `pause` on its machine finds it behind TLS, and does not claim to have stopped it.
    other_user = {"BMAHS_STATE_DIR": str(tmp_path / "other"), "BMAHS_HTTP_PORT": str(PORT)}
    missed = near.run(binary, "pause", env=other_user)
    assert missed.returncode == 1 and f"https://127.0.0.1:{PORT} is NOT paused" in missed.stderr
