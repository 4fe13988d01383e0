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
    timeout-minutes: 90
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
      - name: Speculation, the other routes and several workers
        run: scripts/test.sh tests/speculate tests/vision tests/pooling tests/speech tests/lora tests/parallel
      - name: vllm serve, which fails if the plugin fell back
        run: scripts/test.sh tests/test_serve.py
      - name: The torch shim
        run: scripts/test.sh tests/test_shim_torch.py
      - name: The benchmark, whose GPU is virtual here and slower than a real Mac's
        shell: bash # which sets pipefail
        env:
          VLLM_NO_USAGE_STATS: "1"
          VLLM_HOST_IP: 127.0.0.1
        run: >-
          .venv/bin/metal-plugin bench HuggingFaceTB/SmolLM2-135M-Instruct
          --rounds 3 --context 4096 --output bench-results | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: bench
          path: bench-results
          if-no-files-found: error
