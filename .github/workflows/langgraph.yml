# LangGraph releases often, and the tools depend on how it replays a step. This runs the tests against
# its newest release every week, even if that release is outside the range in pyproject.toml.
name: Newest LangGraph

on:
  schedule:
    - cron: "43 5 * * 2"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      SUME_NO_SKIPS: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # The tests run the released commit.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: sudo apt-get update -q && sudo apt-get install -qy postgresql redis-server
      - name: Install the project, then upgrade LangGraph and LangChain
        run: |
          pip install uv
          uv venv
          uv pip install -e ".[langgraph,postgres,redis]" --group test
          uv pip install --upgrade langchain langchain-core langgraph langgraph-prebuilt \
            langgraph-checkpoint langgraph-checkpoint-postgres langgraph-checkpoint-sqlite
          uv pip list | grep -i '^lang'
      - name: Test
        run: >-
          .venv/bin/pytest -q -n auto --dist worksteal
          --ignore=tests/codegen --ignore=tests/typing --ignore=tests/packaging
          --ignore=tests/docs/test_types.py
