name: Release build

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install build twine && python -m build && twine check --strict dist/*
      - name: Run the wheel outside the checkout
        run: pip install dist/*.whl && cd "$RUNNER_TEMP" && flatscvi demo
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
