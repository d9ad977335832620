name: accelerators

on:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of the self-hosted runner
        type: choice
        options: [cuda, tpu]

permissions:
  contents: read

jobs:
  check:
    runs-on: [self-hosted, "${{ inputs.runner }}"]
    timeout-minutes: 60
    env:
      SAPWOOD_REQUIRE_NATIVE: "1"
      JAX_EXTRA: ${{ inputs.runner == 'cuda' && 'cuda12' || 'tpu' }}
      PLATFORM: ${{ inputs.runner == 'cuda' && 'gpu' || 'tpu' }}
    steps:
      - uses: actions/checkout@v5
      - name: Install
        run: |
          python3 -m venv --clear .venv
          .venv/bin/pip install "jax[$JAX_EXTRA]" ".[test,bench]"
      - name: Self-check
        run: .venv/bin/python -m sapwood --require native "$PLATFORM"
      - name: Device tests
        run: .venv/bin/python -m pytest -m device
      - name: Benchmarks
        run: .venv/bin/python bench/run.py
      - uses: actions/upload-artifact@v4
        with:
          name: bench-${{ inputs.runner }}
          path: bench-results/
