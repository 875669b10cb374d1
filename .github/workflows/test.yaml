name: test

on:
  push: {branches: [main]}
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # Docker works on this runner, so the cluster is kind.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      NRL_REQUIRE_CLUSTER: "1"
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the trainer's 9 GB of packages
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      - run: .ci/run
