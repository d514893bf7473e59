name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - run: python -m pip install -e ".[test]"
      - run: python -m jax_layernorm
      - run: python -m pytest --full -n auto -rs

  gpu-container-versions:
    name: Python 3.12, JAX 0.11.2, from PYTHONPATH
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PYTHONPATH: .
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: >-
          python -m pip install jax==0.11.2 flax llvmlite absl-py pytest pytest-timeout pytest-xdist
          optax cloudpickle orbax-checkpoint
      - run: python -m pytest --full -n auto tests/src/backends/mosaic_gpu tests/test_nnx.py
      - run: .ci/gpu "$RUNNER_TEMP/rehearsal"

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - run: python -m pip install -e ".[lint,gpt2]"
      - run: ruff check .
      - run: ruff format --check .
      - run: mypy
      - run: python -m benchmarks.cpu_compile
      - run: python examples/gpt2.py --tokens 8
