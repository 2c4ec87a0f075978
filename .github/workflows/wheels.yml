name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Tenuto's wheels, and beside them the pinned llama-cpp-python's, which has none of its own.
  wheels:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    env:
      CHECKOUT: ${{ startsWith(matrix.system, 'ubuntu') && '/project' || github.workspace }}
      CIBW_ENVIRONMENT_PASS_LINUX: CMAKE_ARGS PIP_FIND_LINKS
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install 'cibuildwheel~=3.2'
      - name: Use MinGW, since MSVC cannot compile the kernels
        if: runner.os == 'Windows'
        run: printf '%s\n' CC=gcc CXX=g++ CMAKE_GENERATOR=Ninja >> "$GITHUB_ENV"
      - name: llama-cpp-python
        env:
          CIBW_BUILD: cp313-*  # its one wheel serves every Python
          CIBW_SKIP: "*-musllinux_*"
          CIBW_ARCHS: auto64
          CIBW_ENVIRONMENT_MACOS: MACOSX_DEPLOYMENT_TARGET=13.3
          CIBW_BEFORE_BUILD_WINDOWS: pip install delvewheel
          CIBW_REPAIR_WHEEL_COMMAND_WINDOWS: delvewheel repair --ignore-existing --analyze-existing -w {dest_dir} {wheel}
        run: |
          pin=$(grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
          python -m pip download --no-deps --no-binary llama-cpp-python --dest llama "$pin"
          tar -xzf llama/*.tar.gz -C llama --strip-components 1
          export CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE=${CHECKOUT//\\//}/cmake/llama-portable.cmake"
          python -m cibuildwheel llama --output-dir dist
      - name: Tenuto, tested on that wheel
        run: PIP_FIND_LINKS="$CHECKOUT/dist" python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.system }}
          path: dist/*.whl

  source:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - name: Install it, and ask a question
        run: |
          python3 -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install dist/*.tar.gz
          "$RUNNER_TEMP/env/bin/python" .ci/installed.py
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist/*.tar.gz
