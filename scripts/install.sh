#!/usr/bin/env bash
# Build .venv with vLLM, MLX and this plugin. Needs Python 3.11 to 3.14, and no root.
# Does nothing when .venv is up to date. PYTHON names the interpreter to use.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$PWD/.venv

wanted="$PWD $(cat pyproject.toml scripts/constraints.txt scripts/install.sh | cksum)"
if [[ -x $venv/bin/python && $(cat "$venv/installed" 2>/dev/null) == "$wanted" ]]; then
  exit 0
fi

fail() {
  echo "metal-plugin: $*" >&2
  exit 1
}

system=$(uname -s)
if [[ $system == Darwin ]]; then
  # Unlike uname, this names the chip under Rosetta too.
  [[ $(sysctl -n hw.optional.arm64 2>/dev/null) == 1 ]] ||
    fail "this Mac has an Intel processor. MLX needs a Mac with Apple Silicon (M1 or later)."
  macos=$(sw_vers -productVersion)
  ((${macos%%.*} >= 15)) ||
    fail "macOS $macos is too old. Update to macOS 15 or later in System Settings > General."
fi

python=
problem="found no Python 3.11 to 3.14"
for candidate in ${PYTHON:+"$PYTHON"} python3 python3.12 python3.13 python3.11 python3.14; do
  if machine=$("$candidate" -c 'import platform, sys
assert (3, 11) <= sys.version_info[:2] <= (3, 14)
print(platform.machine())' 2>/dev/null); then
    if [[ $system != Darwin || $machine == arm64 ]]; then
      python=$candidate
      break
    fi
    problem="$candidate is an Intel build, or runs under Rosetta"
  fi
  [[ -z ${PYTHON:-} ]] || break
done
[[ -n $python ]] ||
  fail "$problem. Install a native Python (on a Mac: arch -arm64 brew install python@3.12)," \
    "or set PYTHON to one, and run this again from a terminal that does not use Rosetta."

"$python" -m venv --clear "$venv"
"$venv/bin/python" -m pip install --quiet uv
install() {
  "$venv/bin/uv" pip install --python "$venv" --constraint scripts/constraints.txt \
    --compile-bytecode "$@"
}

# Prints the address of the macOS wheel among a vLLM release's files, if one suits this Python.
released_wheel() {
  curl -fsSL "https://api.github.com/repos/vllm-project/vllm/releases/tags/v$1" |
    "$venv/bin/python" -c 'import json, sys
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
print(next(asset["browser_download_url"] for asset in json.load(sys.stdin)["assets"]
           if asset["name"].startswith("vllm-") and asset["name"].endswith(".whl")
           and parse_wheel_filename(asset["name"])[3] & set(sys_tags())))'
}

version=$(sed -n 's/^vllm==//p' scripts/constraints.txt)
install packaging torch torchvision torchcodec
if [[ $system != Darwin ]] || ! wheel=$(released_wheel "$version" 2>/dev/null); then
  if [[ $system == Darwin ]]; then
    xcode-select -p >/dev/null 2>&1 ||
      fail "found no vLLM $version wheel for this Mac, and building one needs Apple's compiler." \
        "Run xcode-select --install, then this again."
    device=cpu path=$venv/bin:/usr/bin:/bin:/usr/sbin:/sbin
  else
    device=empty path=$venv/bin # No device code, so no compiler and none of CUDA's libraries.
  fi
  install cmake ninja jinja2 wheel 'setuptools>=77.0.3,<81' setuptools-scm setuptools-rust
  # The short PATH hides cargo, with which the build would compile vLLM's optional Rust parts.
  # pip would discard a wheel whose version ends in the device's name.
  PATH=$path VLLM_TARGET_DEVICE=$device VLLM_SKIP_VERSION_SUFFIX=1 \
    "$venv/bin/python" -m pip wheel --quiet --no-deps --no-build-isolation --no-binary vllm \
    --wheel-dir "$venv/wheels" "vllm==$version"
  wheel=$(echo "$venv"/wheels/vllm-*.whl)
fi
install "$wheel" --editable '.[dev]'
echo "$wanted" >"$venv/installed"
