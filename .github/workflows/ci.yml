name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: pip install ".[test,cellrank]"
      - run: pytest

  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: lint, command: "ruff check . && ruff format --check ." }
          - { name: types, command: "mypy" }
          - { name: docs, command: "sphinx-build -W docs docs/_build" }
          - { name: notebooks, command: "jupyter execute tutorials/*.ipynb" }
    name: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
      - run: pip install ".[cellrank,dev,docs]"
      - run: ${{ matrix.command }}
