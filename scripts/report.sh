#!/usr/bin/env bash
# Usage: scripts/report.sh [MODEL] [flags of metal-plugin report]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/install.sh"
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
exec metal-plugin report "$@"
