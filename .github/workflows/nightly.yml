name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ matrix.minutes }}
    strategy:
      fail-fast: false
      matrix:
        # The checks that hold a server to a time limit run one at a time.
        include:
          - { name: slow tests, arguments: -m slow -n 2, minutes: 60 }
          - { name: census, arguments: -m census -n 2, minutes: 180 }
          - { name: transformers census, arguments: -m transformers, minutes: 45 }
          - { name: soak, arguments: -m soak, minutes: 90 }
          - { name: stops, arguments: -m stops, minutes: 45 }
          - { name: routes, arguments: -m routes -n 2 --dist loadfile, minutes: 120 }
          - { name: browser, arguments: -m browser, minutes: 30 }
          - { name: parallel census, arguments: -m parallel -k census, minutes: 120 }
          - { name: parallel servers, arguments: -m parallel -k "not census", minutes: 120 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y libopenblas0-pthread espeak-ng
      - name: Require network namespaces, without which the two nodes would share loopback
        if: matrix.name == 'parallel servers'
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          unshare --map-root-user --net ip link add name first type veth peer name second
      - run: scripts/test.sh ${{ matrix.arguments }}
