name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: ubuntu-latest, python: "3.13" }
          - { os: ubuntu-latest, python: "3.14" } # without CrewAI
          - { os: macos-15, python: "3.12" } # Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: smollm2-135m-granite-350m
      - if: runner.os == 'Linux' && matrix.python != '3.14'
        run: python3 run lint
      - run: python3 run test
      # On a Mac these run on the real GPU, and elsewhere in the emulator.
      - if: runner.os == 'macOS'
        run: |
          .venv/bin/python -c "import mlx.core as mx; assert mx.metal.is_available()"
          .venv/bin/pytest -rs tests/metal
