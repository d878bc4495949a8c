name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          # Lint starts no control plane, so it runs only once.
          - name: Lint
            steps: lint
          - name: Kubernetes 1.31
            kubernetes: "1.31"
            steps: unit end-to-end long packaging soak
          - name: Kubernetes 1.34.3
            kubernetes: "1.34.3"
            steps: unit end-to-end long packaging soak
    env:
      OPERATOR_TESTKIT_VERSION: ${{ matrix.kubernetes }}
      # The compiler of `rust-version`, whose wording the compile-error snapshots have.
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
        with:
          # A test builds the last release from its commit.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/micromamba-bin/micromamba
      - name: Prepare the machine
        run: |
          echo "$RUNNER_TEMP/micromamba-bin" >> "$GITHUB_PATH"
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
          # For promtool, which the lint step downloads.
          sudo apt-get update
          # The builds need more room than the runner has free.
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: bash .ci/run ${{ matrix.steps }}
      # The node needs root. It comes last, since it leaves root's files in the target folder.
      - if: matrix.kubernetes == '1.34.3'
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" bash .ci/run node
