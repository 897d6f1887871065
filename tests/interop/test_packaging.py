"""The files of a release. `.ci/packages` installs the crates."""

import json
import os
import platform
import plistlib
import re
import shutil
import signal
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGING = ROOT / "packaging"
THIS_SYSTEM = {"x86_64": "linux-x64", "aarch64": "linux-arm64"}[platform.machine()]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def out(tmp_path_factory, binary):
    """What the workflow assembles. A script that runs the binary stands in for Linux's, and a text for the others."""
    built = tmp_path_factory.mktemp("built")
    for file in ("aarch64-unknown-linux-gnu/bmahs-mcp", "x86_64-unknown-linux-gnu/bmahs-mcp"):
        (built / file).parent.mkdir()
        (built / file).write_text(f'#!/bin/sh\n# {file}\nexec "{binary}" "$@"\n')
    (built / "x86_64-unknown-linux-gnu/bmahs_mcp.whl").write_text("A wheel.")
    (built / "x86_64-pc-windows-msvc").mkdir()
    (built / "x86_64-pc-windows-msvc/bmahs-mcp.exe").write_text("A program.")
    out = tmp_path_factory.mktemp("dist") / "out"
    run(PACKAGING / "assemble", built, out, "Some-Owner/Some-Name")
    return out


def test_each_archive_has_the_program_its_papers_and_a_checksum(out):
    release = out / "release"
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=release).count(": OK") == 12
    (tarred,), (zipped,) = release.glob("*-aarch64-*.tar.gz"), release.glob("*-msvc.zip")
    with tarfile.open(tarred) as archive:
        modes = {member.name.partition("/")[2]: member.mode for member in archive}
    assert modes["bmahs-mcp"] == 0o755
    assert {"LICENSE", "THIRD-PARTY-NOTICES.txt", "man/bmahs-mcp.1", "packaging/bmahs-mcp.service"} <= modes.keys()
    assert "devices/python/bmahs.py" in modes
    with zipfile.ZipFile(zipped) as archive:
        assert {"bmahs-mcp.exe", "completions/_bmahs-mcp.ps1"} <= {n.partition("/")[2] for n in archive.namelist()}
    assert (out / "image/out/arm64/bmahs-mcp").read_text().splitlines()[1].startswith("# aarch64")


def test_the_npm_package_operates_the_demo_and_passes_on_how_it_ended(out, env, tmp_path):
    (launcher,), (program,) = out.glob("release/bmahs-mcp-[0-9]*.tgz"), out.glob(f"release/*-{THIS_SYSTEM}-*.tgz")
    run("npm", "install", "--offline", "--no-audit", "--prefix", tmp_path, program, launcher)
    command = [tmp_path / "node_modules/.bin/bmahs-mcp", "--demo"]
    env = env | {"PATH": str(Path(shutil.which("node")).parent)}
    assert '"level": 80' in run(*command, "ctl", "demo-light", "brightness", "--arg", "level=80", env=env)
    assert subprocess.run([*command, "--no-such-flag"], env=env, capture_output=True).returncode == 2

    for ending in (signal.SIGTERM, signal.SIGINT):
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            server.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
            server.stdin.flush()
            assert json.loads(server.stdout.readline())["id"] == 1
            server.send_signal(ending)
            # The program holds the pipe too, so its end shows that both have gone.
            assert server.stdout.read() == b""


def test_the_bundle_for_claude_desktop_starts_what_its_manifest_names(out, env, tmp_path):
    (bundle,) = out.glob(f"release/*-{THIS_SYSTEM}.mcpb")
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(tmp_path)
        server = json.loads(archive.read("manifest.json"))["server"]
        (tmp_path / server["entry_point"]).chmod(archive.getinfo(server["entry_point"]).external_attr >> 16)
    command = [server["mcp_config"]["command"].replace("${__dirname}", str(tmp_path)), *server["mcp_config"]["args"]]
    assert '"on": true' in run(*command, "--demo", "ctl", "demo-light", "on", env=env)


@pytest.mark.parametrize(
    ("folder", "tagged", "is_copied"),
    [
        (".npm/_npx/1f/node_modules/bmahs-mcp-linux-x64", None, True),
        (".cache/uv/archive-v0/1f/bin", ".cache/uv", True),
        ("uv/tools/bmahs-mcp/bin", "uv/tools/bmahs-mcp", False),
    ],
)
def test_setup_records_no_path_in_a_cache(binary, env, tmp_path, folder, tagged, is_copied):
    installed = tmp_path / "installed"
    (installed / folder).mkdir(parents=True)
    program = shutil.copy(binary, installed / folder)
    if tagged:
        (installed / tagged / "CACHEDIR.TAG").touch()
    command = json.loads(run(program, "setup", "cursor", env=env))["mcpServers"]["bmahs"]["command"]
    assert (command != program) == is_copied
    if is_copied:
        os.utime(program, (0, 1))
        run(program, "setup", "cursor", env=env)
        assert Path(command).stat().st_mtime == 1
        shutil.rmtree(installed)
    assert '"on": true' in run(command, "--demo", "ctl", "demo-light", "on", env=env)


def test_the_notices_cover_crates_of_every_system_and_what_they_bundle(out):
    notices = (out / "common/THIRD-PARTY-NOTICES.txt").read_text()
    wanted = ["Nordic Semiconductor ASA", "Lua.org, PUC-Rio", "The Academic Free License", "Mozilla Public License"]
    assert [each for each in [*wanted, "\ntokio ", "\nobjc2 ", "\nwindows-sys "] if each not in notices] == []
    assert "clap_mangen" not in notices


def test_the_manual_and_the_completions_follow_the_command_line(out):
    assert "allow\\-write" in (out / "common/man/bmahs-mcp-ble-write.1").read_text()
    script = """source completions/bmahs-mcp.bash; COMP_WORDS=(bmahs-mcp setup cl) COMP_CWORD=2
        $(complete -p bmahs-mcp | grep -o '_bmahs[^ ]*') bmahs-mcp cl setup; echo "${COMPREPLY[@]}" """
    assert run("bash", "-c", script, cwd=out / "common").split() == ["claude-code", "claude-desktop"]


def test_the_registry_entry_is_filled_in_and_names_real_settings(out, binary, env):
    text = (out / "release/server.json").read_text()
    server, version = json.loads(text), run(binary, "--version").split()[1]
    (package,) = server["packages"]
    assert "PLACEHOLDER" not in text
    assert (server["name"], server["version"]) == ("io.github.Some-Owner/bmahs-mcp", version)
    assert package["identifier"] == f"ghcr.io/some-owner/some-name:{version}"
    for variable in package["environmentVariables"]:
        refused = subprocess.run([binary, "--demo", "discover"], env=env | {variable["name"]: "["}, capture_output=True)
        assert variable["name"].encode() in refused.stderr


def test_systemd_accepts_the_unit_and_finds_it_confined(binary, tmp_path):
    unit = tmp_path / "bmahs-mcp.service"
    unit.write_text((PACKAGING / unit.name).read_text().replace("/usr/local/bin/bmahs-mcp", str(binary)))
    assert unit.name not in run("systemd-analyze", "verify", "--man=no", unit, stderr=subprocess.STDOUT)
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_property_list_is_well_formed():
    assert plistlib.loads((PACKAGING / "Info.plist").read_bytes())["CFBundleIdentifier"] == "local.bmahs-mcp"


def test_the_plugins_manifests_agree():
    def read(path):
        return json.loads((ROOT / path).read_text())

    (listed,) = read(".claude-plugin/marketplace.json")["plugins"]
    folder = Path(listed["source"])
    portable, claude = read(folder / "plugin.json"), read(folder / ".claude-plugin/plugin.json")
    assert (portable["name"], portable["description"]) == (listed["name"], claude["description"])
    assert read(folder / claude["mcpServers"])["mcpServers"]["bmahs"]["command"] == "bmahs-mcp"
    (skill,) = (ROOT / folder).glob("skills/*/SKILL.md")
    assert re.match(rf"---\nname: {skill.parent.name}\ndescription: .{{1,1024}}\n", skill.read_text())
