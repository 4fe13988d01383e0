name: Newest releases

on:
  schedule:
    - cron: "43 4 * * 1,4" # Mondays and Thursdays. vLLM has a release about every two weeks.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        tests: [not slow, slow]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y libopenblas0-pthread
      - run: scripts/test_newest.sh --numprocesses 2 --dist loadfile -m "${{ matrix.tests }}"
