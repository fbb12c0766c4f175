name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    name: tests, lint, demo, regenerate --check
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # The tests run the released commits.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: temporalio/setup-temporal@v0
      - run: .ci/run

  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
        dependencies: [oldest, newest]
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # The tests run the released commits.
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -q && sudo apt-get install -qy postgresql pgbouncer redis-server
      - run: pip install "nox[uv]"
      - run: nox -s "versions-${{ matrix.python }}(${{ matrix.dependencies }})"
