#!/usr/bin/env bash
# Usage: scripts/test.sh [pytest arguments]. With none, the static checks run first,
# and the slow tests are left out. The long checks run only when -m names their marker:
# docs/testing.md lists them.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh
source scripts/environment.sh

if [[ $# -eq 0 ]]; then
  ruff check .
  ruff format --check .
  mypy
  lint-imports
  set -- --numprocesses 2 --dist loadfile -m "not slow"
fi
OPENBLAS_NUM_THREADS=1 exec pytest "$@"
