name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15 # arm64
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/install.sh
      - name: Require a Metal GPU, without which the tests would skip the shaders
        run: .venv/bin/python -c "import mlx.core as mx; assert mx.metal.is_available()"
      - name: Kernels on Metal
        run: scripts/test.sh tests/kernels
      - name: The engine on Metal
        run: scripts/test.sh tests/worker tests/models/test_families.py
      - name: vllm serve, which fails if the plugin fell back
        run: scripts/test.sh tests/test_serve.py
      - name: The torch shim
        run: scripts/test.sh tests/test_shim_torch.py
