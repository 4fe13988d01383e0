#!/usr/bin/env bash
# Runs the sampling and generation tests from vLLM's own source release on the plugin.
# Usage: scripts/conformance.sh [pytest arguments]. docs/testing.md explains the exclusions.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh
source scripts/environment.sh
version=$(sed -n 's/^vllm==//p' scripts/constraints.txt)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

uv pip install --quiet --python .venv --constraint scripts/constraints.txt tblib pytest-asyncio \
  'setuptools>=77.0.3,<81' setuptools-scm setuptools-rust
VLLM_TARGET_DEVICE=empty VLLM_SKIP_VERSION_SUFFIX=1 pip download --quiet --no-deps \
  --no-build-isolation --no-binary vllm --dest "$scratch" "vllm==$version"
cd "$scratch"
tar xzf "vllm-$version.tar.gz" --strip-components 1 "vllm-$version/tests"

files=(
  tests/samplers/test_{logprobs,no_bad_words,ignore_eos}.py
  tests/entrypoints/llm/test_generate.py
  tests/detokenizer/test_stop_reason.py
  tests/v1/sample/test_sampling_params_e2e.py
  tests/v1/e2e/general/test_context_length.py
)
# Small open models in place of the others, and float32 where MLX has only a CPU.
edits=(
  -e 's#, "meta-llama/Llama-3.2-1B"##'
  -e 's#vllm/tiny-random-LlamaForCausalLM#distilbert/distilgpt2#'
  -e 's#"vllm/llama-160m", 2048#"distilbert/distilgpt2", 1024#'
  -e 's#\(2047, 1\)#(1023, 1)#; s#\(2048, 1\)#(1024, 1)#' # the ends of its context
  -e 's#vllm/llama-160m#distilbert/distilgpt2#'
  -e '/load_format="dummy"/d'
  -e '/^@create_new_process_for_each_test/d' # It forks, and MLX's threads do not survive that.
  -e 's#kv_cache_bytes = 2_000_000#kv_cache_bytes = 8_000_000#' # 3 of its blocks
)
if [[ $(uname -s) != Darwin ]]; then
  edits+=(-e 's#"half"#"float"#')
  export METAL_PLUGIN_BACKEND=${METAL_PLUGIN_BACKEND:-portable}
fi
sed -E -i.original "${edits[@]}" "${files[@]}"

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1
export VLLM_ENABLE_V1_MULTIPROCESSING=${VLLM_ENABLE_V1_MULTIPROCESSING:-0} # Engines start sooner.
pytest "${files[@]}" -k "not test_one_token_bad_word and not test_stop_token_ids" "$@"
