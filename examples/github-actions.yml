# Copy to .github/workflows/parity.yml, and set the repository variable PARITY_PACKAGE to where
# parity installs from: a wheel's URL, or git+https://... at a commit.
name: parity

on:
  pull_request:

permissions:
  contents: read

env:
  PARITY_PACKAGE: ${{ vars.PARITY_PACKAGE }}

jobs:
  gate:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        part: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/parity/programs
            ~/.cache/huggingface
            ~/.cache/pip
          key: parity-${{ matrix.part }}-${{ hashFiles('parity.toml', 'parity.lock') }}
      - run: pip install "$PARITY_PACKAGE"
      - run: parity gate --partition "${{ matrix.part }}/2" --out part
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: part-${{ matrix.part }}
          path: part

  verdict:
    needs: gate
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Merging needs neither torch nor IREE's compiler.
      - run: pip install --no-deps "$PARITY_PACKAGE" && pip install numpy
      - uses: actions/download-artifact@v4
        with:
          pattern: part-*
          path: parts
      - run: parity report parts
      - if: always()
        run: cat parts/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: parity-report
          path: parts
