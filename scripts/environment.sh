# shellcheck shell=bash
# Sourced by the other scripts: puts .venv on the PATH, and on Linux picks a fast BLAS.
PATH=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH

# MLX's Linux wheel bundles the reference BLAS, which is many times slower than OpenBLAS.
if [[ $(/sbin/ldconfig -p 2>/dev/null) == *libopenblas.so.0* ]]; then
  export LD_PRELOAD=libopenblas.so.0${LD_PRELOAD:+:$LD_PRELOAD}
fi
