#!/usr/bin/env bash
# After a server has started: list what it found, and write its latency rows.
set -euo pipefail
moe-autotune show
moe-autotune export -o moe_perf.csv
