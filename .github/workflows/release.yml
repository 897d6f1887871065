# A tag such as v0.2.0 makes a draft release and pushes an image. Run by hand, it only builds.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # In Debian 12, so that the binary asks for no newer glibc than 2.36.
        include:
          - { target: x86_64-unknown-linux-gnu, os: ubuntu-24.04, container: "rust:1.95-bookworm" }
          - { target: aarch64-unknown-linux-gnu, os: ubuntu-24.04-arm, container: "rust:1.95-bookworm" }
          - { target: aarch64-apple-darwin, os: macos-15 }
          - { target: x86_64-apple-darwin, os: macos-15-intel }
          - { target: x86_64-pc-windows-msvc, os: windows-2025 }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    env:
      # So that Windows needs no Visual C++ runtime.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
      TRIPLE: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - uses: astral-sh/setup-uv@v7
      - name: Build the program and its wheel
        run: |
          uv run --no-project --python 3.12 python -X utf8 packaging/notices.py >LICENSE-THIRD-PARTY.txt
          uvx "maturin>=1.9,<2" build --release --target "$TRIPLE" --out "target/$TRIPLE/release"
      - name: Sign, so that macOS ties the Bluetooth permission to the embedded Info.plist
        if: runner.os == 'macOS'
        run: |
          cd "target/$TRIPLE/release"
          codesign --force --sign - bmahs-mcp
          uvx wheel unpack --dest unpacked ./*.whl
          cp bmahs-mcp unpacked/*/*.data/scripts
          uvx wheel pack unpacked/*
      - name: Operate the demo
        run: |
          program=target/$TRIPLE/release/bmahs-mcp
          "$program" --demo ctl demo-light brightness --arg level=80
          uvx --from "target/$TRIPLE/release/"*.whl bmahs-mcp --demo ctl "Bedroom thermometer" read
          [ "$GITHUB_REF_TYPE" != tag ] || [ "$("$program" --version)" = "bmahs-mcp ${GITHUB_REF_NAME#v}" ]
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.target }}
          path: |
            target/${{ matrix.target }}/release/bmahs-mcp
            target/${{ matrix.target }}/release/bmahs-mcp.exe
            target/${{ matrix.target }}/release/*.whl
          if-no-files-found: error

  assemble:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v6
        with:
          path: ${{ runner.temp }}/built
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - run: packaging/assemble "$RUNNER_TEMP/built" dist "$GITHUB_REPOSITORY"
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: |
            dist/release
            dist/image

  # The only job that may write. It runs no code of this project's or of its dependencies.
  publish:
    if: github.event_name == 'push'
    needs: assemble
    runs-on: ubuntu-24.04
    permissions:
      attestations: write
      contents: write
      id-token: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v6
        with:
          name: dist
          path: dist
      - uses: actions/attest-build-provenance@v3
        with:
          subject-checksums: dist/release/SHA256SUMS
      - id: names
        run: |
          jq --raw-output '.packages[0].identifier as $tag | "server=\(.name)", "tag=\($tag)", "image=\($tag | split(":")[0])"' \
            dist/release/server.json >>"$GITHUB_OUTPUT"
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - id: image
        uses: docker/build-push-action@v6
        with:
          context: .
          build-contexts: build=dist/image
          platforms: linux/amd64,linux/arm64
          push: true
          tags: ${{ steps.names.outputs.tag }}
          # By the first, the MCP registry knows whose image it is.
          labels: |
            io.modelcontextprotocol.server.name=${{ steps.names.outputs.server }}
            org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
      - uses: actions/attest-build-provenance@v3
        with:
          subject-name: ${{ steps.names.outputs.image }}
          subject-digest: ${{ steps.image.outputs.digest }}
          push-to-registry: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." dist/release/*
        env:
          GH_TOKEN: ${{ github.token }}
