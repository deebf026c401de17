# Builds each wheel on its own system and tests it there. A tag also gets a draft release that holds them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: linux-x86_64, runner: ubuntu-24.04, python: "3.11" }
          - { system: linux-aarch64, runner: ubuntu-24.04-arm, python: "3.11" }
          # IREE's compiler has no macOS wheel for 3.11.
          - { system: darwin-arm64, runner: macos-15, python: "3.12" }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: ./dev wheels --only "$SYSTEM"
        env:
          SYSTEM: ${{ matrix.system }}
      - name: Install it as a user would, and judge a trace and a built-in port
        run: ./dev check-install --wheel target/wheels/*.whl
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.system }}
          path: target/wheels/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: wheel-*
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
