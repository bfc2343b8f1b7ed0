#!/usr/bin/env bash
# Fill the cache in a build job, on one GPU and with no checkpoint. The server then times nothing.
set -euo pipefail
model=${MODEL:-deepseek-ai/DeepSeek-V3} tp=${TP:-8}
moe-autotune plan "$model" --tp "$tp"
MOE_AUTOTUNE=1 moe-autotune doctor "$model" --tp "$tp" --moe-backend triton
moe-autotune tune "$model" --tp "$tp" --moe-backend triton "$@"
moe-autotune report -o report.html
