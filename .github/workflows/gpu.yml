name: GPU

# A pull request runs when a maintainer adds the label, at the commit it has then: a later push needs
# the label again. The event is pull_request, and no step uses a secret, so a fork's code gets none.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  pull_request:
    types: [labeled]

permissions:
  contents: read

jobs:
  suites:
    if: github.event_name != 'pull_request' || github.event.label.name == 'gpu'
    strategy:
      fail-fast: false
      matrix:
        include:
          - card: sm86
            golden: ""
          - card: sm90
            golden: assets/losses/qwen3_cuda.txt
    runs-on: [self-hosted, "${{ matrix.card }}"]
    concurrency:
      group: gpu-${{ matrix.card }}-${{ github.ref }}
      cancel-in-progress: true
    timeout-minutes: 90
    env:
      RLMESH_CI_JOB: ${{ github.run_id }}-${{ github.run_attempt }}-${{ matrix.card }}
      GOLDEN: ${{ matrix.golden }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - name: Check that torch sees the card
        run: uv run python -c "import torch; print(torch.cuda.get_device_name())"
      - run: uv run pytest -m 'not slow' --basetemp "$RUNNER_TEMP/pytest"
      - run: uv run .ci/guards outputs/guards "$GOLDEN"
      - name: End every process that this job started
        if: always()
        run: |
          job=$RLMESH_CI_JOB
          export -n RLMESH_CI_JOB
          for file in /proc/[0-9]*/environ; do
            pid=${file//[^0-9]/}
            if [ "$pid" != $$ ] && grep -qzxF "RLMESH_CI_JOB=$job" "$file" 2>/dev/null; then
              kill -KILL "$pid" || true
            fi
          done
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ matrix.card }}
          path: |
            outputs/**/*.log
            outputs/**/*.jsonl
            outputs/**/losses.txt
            ${{ runner.temp }}/pytest/**/*.log
