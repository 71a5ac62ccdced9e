name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The default torch wheel brings gigabytes of CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { versions: usual, python: "3.11" }
          - { versions: oldest, python: "3.11" }
          - { versions: newest, python: "3.14" }
          - { versions: newest-jax, python: "3.14", backends: jax }
    env:
      VERSIONS: ${{ matrix.versions }}
      BACKENDS: ${{ matrix.backends }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/check
