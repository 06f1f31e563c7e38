name: CPU

on: [push, pull_request]

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for torch and vLLM
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install bubblewrap, and allow its namespaces
        run: |
          sudo apt-get update -qq && sudo apt-get install -y -qq bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: cpu-logs
          path: |
            outputs/**/*.log
            outputs/**/*.jsonl
