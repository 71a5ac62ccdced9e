name: nightly

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # The default torch wheel brings gigabytes of CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  # kerasutils uses a few of Keras's private names. This tells of a move before it is released.
  unreleased-keras:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      VERSIONS: unreleased
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - run: scripts/check

  every-test:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        backend: [tensorflow, jax, torch]
    env:
      BACKENDS: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: scripts/check-all
      - if: failure()
        run: tail -n 200 .cache/check-all/*/*.log
