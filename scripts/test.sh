#!/usr/bin/env bash
# Usage: scripts/test.sh [pytest arguments]. With none, the static checks run first.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh
source scripts/environment.sh

if [[ $# -eq 0 ]]; then
  ruff check .
  ruff format --check .
  mypy
  lint-imports
  set -- --numprocesses 2 --dist loadfile
fi
OPENBLAS_NUM_THREADS=1 exec pytest "$@"
