name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests install Debian's packages, and make network namespaces of their own.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: rustup target add x86_64-pc-windows-msvc aarch64-apple-darwin
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: bash .ci/run
