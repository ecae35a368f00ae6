# On a tag such as v0.3.0: builds the wheels, tests each on its own architecture, and attaches them to a release.
# Started by hand, it only builds and tests.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the package's version
        if: github.ref_type == 'tag'
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" ompplace/__init__.py
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/wheels
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Install the wheel
        run: |
          pip install --no-index --no-deps --only-binary :all: --find-links dist ompplace
          pip install 'ompplace[test]'
      # From inside the checkout, Python would import that in place of the wheel.
      - run: pytest -n 2 -m 'not slow' "$GITHUB_WORKSPACE/tests"
        working-directory: ${{ runner.temp }}

  attach:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
