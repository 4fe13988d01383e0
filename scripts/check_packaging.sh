#!/usr/bin/env bash
# Installs the plugin outside the checkout, from a wheel and from a git URL, and serves from each.
# The git URL gives the last commit. Run it on Linux, where scripts/install.sh keeps vLLM's wheel.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
scripts/install.sh
uv=$root/.venv/bin/uv
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$uv" build --quiet --wheel --out-dir "$scratch"
mkdir "$scratch/checks"
cp tests/__init__.py tests/support/server.py "$scratch/checks"
cd "$scratch"

for source in "$scratch"/*.whl "git+file://$root"; do
  "$uv" venv --quiet --clear --python "$root/.venv/bin/python" venv
  "$uv" pip install --quiet --python venv --constraint "$root/scripts/constraints.txt" \
    "$root"/.venv/wheels/vllm-*.whl torchvision torchcodec "metal-plugin[emulator] @ $source"
  env -u PYTHONPATH venv/bin/python - <<'PYTHON'
from checks.server import SMOL, serving

with serving(SMOL, "emulated", "--dtype", "float32", "--kv-cache-memory-bytes", "100M") as server:
    reply = server.client.completions.create(
        model="model", prompt="The capital of France is", temperature=0, max_tokens=1
    )
    assert reply.choices[0].text == " Paris" and "Serving on the emulated backend" in server.log
PYTHON
  echo "Served from $source"
done
