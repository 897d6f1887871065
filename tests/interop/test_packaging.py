"""The files of a release. `.ci/packages` installs the crates."""

import json
import plistlib
import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGING = ROOT / "packaging"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """What the workflow assembles, with a line of text for each binary."""
    built = tmp_path_factory.mktemp("built")
    for file in ("aarch64-unknown-linux-gnu/bmahs-mcp", "x86_64-pc-windows-msvc/bmahs-mcp.exe"):
        (built / file).parent.mkdir()
        (built / file).write_text(file)
    out = tmp_path_factory.mktemp("dist") / "out"
    run(PACKAGING / "assemble", built, out, "Some-Owner/Some-Name")
    return out


def test_each_archive_has_the_program_its_papers_and_a_checksum(out):
    release = out / "release"
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=release).count(": OK") == 3
    (tarred,), (zipped,) = release.glob("*-linux-gnu.tar.gz"), release.glob("*-msvc.zip")
    with tarfile.open(tarred) as archive:
        modes = {member.name.partition("/")[2]: member.mode for member in archive}
    assert modes["bmahs-mcp"] == 0o755
    assert {"LICENSE", "THIRD-PARTY-NOTICES.txt", "man/bmahs-mcp.1", "packaging/bmahs-mcp.service"} <= modes.keys()
    with zipfile.ZipFile(zipped) as archive:
        assert {"bmahs-mcp.exe", "completions/_bmahs-mcp.ps1"} <= {n.partition("/")[2] for n in archive.namelist()}
    assert (out / "image/out/arm64/bmahs-mcp").read_text().startswith("aarch64")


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
