# Copy to .github/workflows/parity.yml, and set PARITY_PACKAGE below. It uses no variable and no
# secret, so it runs for a fork's pull request too.
name: parity

on:
  pull_request:
  # Name your default branch. A pull request can read that branch's cache, but not another pull request's.
  push:
    branches: [main, master]

permissions:
  contents: read

env:
  # Where parity installs from: its git address at a commit, or a wheel's URL.
  PARITY_PACKAGE: git+https://example.com/parity.git@COMMIT
  PYTHON_VERSION: "3.11"

jobs:
  # Building takes minutes, so it happens once for each value of PARITY_PACKAGE.
  wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - id: cache
        uses: actions/cache@v6
        with:
          path: wheel
          key: parity-wheel-${{ env.PYTHON_VERSION }}-${{ env.PARITY_PACKAGE }}
      - if: steps.cache.outputs.cache-hit != 'true'
        run: pip wheel --no-deps --wheel-dir wheel "$PARITY_PACKAGE"
      - uses: actions/upload-artifact@v7
        with:
          name: parity-wheel
          path: wheel

  gate:
    needs: wheel
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        # To spread the runs over machines, list more parts: [1, 2, 3]. Each needs at least one run.
        part: [1]
    env:
      CACHED: |
        ~/.cache/parity/programs
        ~/.cache/huggingface/hub
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - uses: actions/download-artifact@v8
        with:
          name: parity-wheel
          path: ${{ runner.temp }}/wheel
      # The brackets name the extras that the runs need. A gate of traces needs none.
      - run: pip install "$(echo "$RUNNER_TEMP"/wheel/*.whl)[iree]"
      - id: cache
        uses: actions/cache/restore@v6
        with:
          path: ${{ env.CACHED }}
          key: parity-${{ matrix.part }}-${{ hashFiles('parity.toml', 'parity.lock') }}-${{ env.PARITY_PACKAGE }}
          restore-keys: parity-${{ matrix.part }}-
      # If parity.toml names traces, have your port write them here.
      - name: Run the gate
        run: parity gate --partition "$PARTITION" --out "$RUNNER_TEMP/part"
        env:
          PARTITION: ${{ matrix.part }}/${{ strategy.job-total }}
      # Saved after a failing gate too, or a red default branch would leave every pull request cold.
      - if: ${{ !cancelled() && github.event_name == 'push' && steps.cache.outcome == 'success' && steps.cache.outputs.cache-hit != 'true' }}
        uses: actions/cache/save@v6
        with:
          path: ${{ env.CACHED }}
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: part-${{ matrix.part }}
          path: ${{ runner.temp }}/part

  # Make this job the required check. It fails if a part has failed or is missing.
  verdict:
    needs: gate
    if: always()
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - uses: actions/download-artifact@v8
        with:
          name: parity-wheel
          path: wheel
      # Merging needs neither torch nor IREE's compiler.
      - run: pip install --no-deps wheel/*.whl numpy
      - uses: actions/download-artifact@v8
        with:
          pattern: part-*
          path: parts
      - name: Merge the parts
        run: parity report parts
      - name: Show the summary
        if: always() && hashFiles('parts/summary.md') != ''
        run: cat parts/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: parity-report
          path: parts
