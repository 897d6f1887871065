"""Makes the npm packages, and a bundle for Claude Desktop for each system. `assemble` runs it."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

NAME = "bmahs-mcp"
DESCRIPTION = "Finds and operates BMAHS devices on the LAN and Bluetooth LE peripherals nearby."
PAPERS = ("LICENSE", "THIRD-PARTY-NOTICES.txt", "README.md")
# These give Node's names for the parts of a Rust target.
PROCESSORS = {"x86_64": "x64", "aarch64": "arm64"}
SYSTEMS = {"linux": "linux", "darwin": "darwin", "windows": "win32"}


@dataclass(frozen=True)
class Build:
    program: Path
    system: str
    processor: str

    @staticmethod
    def in_folder(folder: Path) -> "Build":
        processor, _, system, *_ = folder.name.split("-")
        (program,) = folder.glob(f"{NAME}*")
        return Build(program, SYSTEMS[system], PROCESSORS[processor])

    @property
    def package(self) -> str:
        return f"{NAME}-{self.system}-{self.processor}"


@dataclass(frozen=True)
class Release:
    version: str
    repository: str
    papers: Path
    out: Path

    def add_launcher_package(self, builds: list[Build]) -> None:
        """npm installs only the optional dependency that fits the machine, and runs no script."""
        launcher = Path(__file__).with_name("npm-launcher.mjs")
        dependencies = {build.package: self.version for build in builds}
        fields = {"bin": {NAME: launcher.name}, "engines": {"node": ">=18"}, "optionalDependencies": dependencies}
        self._add_package(NAME, launcher, fields)

    def add_program_package(self, build: Build) -> None:
        self._add_package(build.package, build.program, {"os": [build.system], "cpu": [build.processor]})

    def add_desktop_bundle(self, build: Build) -> None:
        program = build.program.name
        manifest = {
            "manifest_version": "0.3",
            "author": {"name": self.repository.partition("/")[0]},
            "compatibility": {"platforms": [build.system]},
            "server": {
                "type": "binary",
                "entry_point": program,
                "mcp_config": {"command": "${__dirname}/" + program, "args": []},
            },
        }
        with tempfile.TemporaryDirectory() as folder:
            self._fill(Path(folder), build.program, "manifest.json", {**self._about(NAME), **manifest})
            stem = self.out / f"{NAME}-{self.version}-{build.system}-{build.processor}"
            shutil.move(shutil.make_archive(str(stem), "zip", folder), f"{stem}.mcpb")

    def _add_package(self, name: str, program: Path, fields: Mapping[str, object]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self._fill(Path(folder), program, "package.json", {**self._about(name), **fields})
            subprocess.run(["npm", "pack", "--silent", "--pack-destination", self.out], cwd=folder, check=True)

    def _about(self, name: str) -> dict[str, object]:
        repository = {"type": "git", "url": f"https://github.com/{self.repository}"}
        about = {"name": name, "version": self.version, "description": DESCRIPTION, "license": "MIT"}
        return {**about, "repository": repository}

    def _fill(self, folder: Path, program: Path, manifest_name: str, manifest: dict[str, object]) -> None:
        for paper in PAPERS:
            shutil.copy(self.papers / paper, folder)
        Path(shutil.copy(program, folder)).chmod(0o755)
        (folder / manifest_name).write_text(json.dumps(manifest, indent=2) + "\n")


def main() -> None:
    built, papers, out, version, repository = sys.argv[1:]
    release = Release(version, repository, Path(papers), Path(out))
    builds = [Build.in_folder(folder) for folder in sorted(Path(built).iterdir())]
    for build in builds:
        release.add_program_package(build)
        release.add_desktop_bundle(build)
    release.add_launcher_package(builds)


if __name__ == "__main__":
    main()
