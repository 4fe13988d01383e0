#!/usr/bin/env bash
# Usage: scripts/serve.sh [MODEL] [vllm serve flags]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/install.sh"
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"

if [[ $(uname -s) == Darwin ]]; then
  model=mlx-community/Qwen3-4B-Instruct-2507-4bit
else
  model=HuggingFaceTB/SmolLM2-135M-Instruct
  export METAL_PLUGIN_BACKEND=${METAL_PLUGIN_BACKEND:-portable}
fi
if [[ $# -gt 0 && $1 != -* ]]; then
  model=$1
  shift
fi
exec vllm serve "$model" "$@"
