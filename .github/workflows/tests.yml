name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  suite:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v5
      # Not pip's cache: llama.cpp is compiled for the processor of one runner.
      - uses: actions/cache@v4
        with:
          path: .cache
          key: models-${{ hashFiles('src/tenuto/store/convert/*.py') }}
      - run: .ci/run

  install:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - if: runner.os == 'Windows'
        shell: bash
        run: |
          printf '%s\n' CC=gcc CXX=g++ CMAKE_GENERATOR=Ninja >> "$GITHUB_ENV"
          echo "CMAKE_ARGS=-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(cygpath -m "$PWD")/cmake/llama-lean.cmake" >> "$GITHUB_ENV"
      - run: python -m pip install .
      - run: python .ci/installed.py
