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
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/install.sh
      # Each step below runs even if an earlier one has failed, or has hung until its time limit.
      - name: Require a Metal GPU, without which the tests would skip the shaders
        if: ${{ !cancelled() }}
        timeout-minutes: 5
        run: .venv/bin/python -c "import mlx.core as mx; assert mx.metal.is_available()"
      - name: The report that Mac owners send
        if: ${{ !cancelled() }}
        timeout-minutes: 40
        shell: bash # which sets pipefail
        run: scripts/report.sh --time-limit 600 | sed 's/^/- /' | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: metal-report
          path: metal-report.json
          if-no-files-found: error
      - name: Kernels on Metal
        if: ${{ !cancelled() }}
        timeout-minutes: 30
        run: scripts/test.sh tests/kernels
      - name: Sampling on Metal
        if: ${{ !cancelled() }}
        timeout-minutes: 20
        run: scripts/test.sh tests/sampling
      - name: The engine on Metal
        if: ${{ !cancelled() }}
        timeout-minutes: 30
        run: scripts/test.sh tests/worker tests/models/test_families.py
      - name: Speculation, the other routes and several workers
        if: ${{ !cancelled() }}
        timeout-minutes: 45
        run: scripts/test.sh tests/speculate tests/vision tests/pooling tests/speech tests/lora tests/parallel
      - name: GGUF and the disk cache, which write to the GPU's buffers from the host
        if: ${{ !cancelled() }}
        timeout-minutes: 25
        run: scripts/test.sh tests/gguf tests/disk_cache -m "not slow"
      - name: vllm serve, which fails if the plugin fell back
        if: ${{ !cancelled() }}
        timeout-minutes: 20
        run: scripts/test.sh tests/test_serve.py
      - name: The torch shim
        if: ${{ !cancelled() }}
        timeout-minutes: 5
        run: scripts/test.sh tests/test_shim_torch.py
      - name: The benchmark, whose GPU is virtual here and slower than a real Mac's
        if: ${{ !cancelled() }}
        timeout-minutes: 25
        shell: bash # which sets pipefail
        env:
          VLLM_NO_USAGE_STATS: "1"
          VLLM_HOST_IP: 127.0.0.1
        run: >-
          .venv/bin/metal-plugin bench HuggingFaceTB/SmolLM2-135M-Instruct
          --rounds 3 --context 4096 --output bench-results | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: bench
          path: bench-results
          if-no-files-found: error
