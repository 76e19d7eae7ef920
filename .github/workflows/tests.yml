name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"  # ComfyUI's master moves even when the pack does not.

permissions:
  contents: read

jobs:
  cpu:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}  # .ci/run takes its HIP compiler from Debian.
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10", container: "python:3.10-bookworm" }
          - { os: ubuntu-latest, python: "3.13", container: "python:3.13-bookworm" }
          - { os: windows-latest, python: "3.12" }
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          path: pack
      - uses: actions/checkout@v4
        with:
          repository: Comfy-Org/ComfyUI
          path: ComfyUI
      - uses: actions/setup-python@v5
        if: runner.os == 'Windows'
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
      - name: Lint, test, and compile every config
        if: runner.os == 'Linux'
        run: COMFYUI_PATH=$PWD/ComfyUI bash pack/.ci/run
      - name: Lint and test
        if: runner.os == 'Windows'
        run: python pack/scripts/run_tests.py --slow
        env:
          COMFYUI_PATH: ${{ github.workspace }}/ComfyUI
