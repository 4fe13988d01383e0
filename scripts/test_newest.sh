#!/usr/bin/env bash
# Usage: scripts/test_newest.sh [pytest arguments]. Runs the tests against the newest releases of
# vLLM, the MLX packages and transformers, whatever pyproject.toml and scripts/constraints.txt allow.
# It works on a temporary copy of the checkout, so .venv stays as it is. With no arguments, the slow
# tests are left out. PYTHON names the interpreter to use.
set -euo pipefail
cd "$(dirname "$0")/.."
packages=(vllm mlx mlx-lm mlx-vlm mlx-audio transformers)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkdir "$scratch/checkout"
tar -c -f - --exclude .git --exclude .venv . | tar -x -f - -C "$scratch/checkout"
"${PYTHON:-python3}" -m venv "$scratch/tools"
"$scratch/tools/bin/pip" install --quiet --upgrade pip

# Only our own tools keep their pins, so that torch and the rest can follow the new releases.
constraints=$scratch/checkout/scripts/constraints.txt
grep -E '^(pytest|ziglang)==' scripts/constraints.txt >"$constraints"
for name in "${packages[@]}"; do
  newest=$("$scratch/tools/bin/pip" index versions --json "$name" |
    "$scratch/tools/bin/python" -c 'import json, sys; print(json.load(sys.stdin)["latest"])')
  echo "Testing with $name $newest (pinned: $(sed -n "s/^$name==//p" scripts/constraints.txt))"
  echo "$name==$newest" >>"$constraints"
  sed -E -i.original "/\"${name}[[>]/ s/,<[0-9.]+//" "$scratch/checkout/pyproject.toml"
done

# vLLM has an upper bound of its own on transformers, and an override makes uv ignore it.
grep '^transformers==' "$constraints" >"$scratch/overrides.txt"
[[ $# -gt 0 ]] || set -- --numprocesses 2 --dist loadfile -m "not slow"
UV_OVERRIDE=$scratch/overrides.txt "$scratch/checkout/scripts/test.sh" "$@"
