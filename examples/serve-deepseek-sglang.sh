#!/usr/bin/env bash
# DeepSeek-V3 in fp8 blocks on eight GPUs. Further arguments go to SGLang.
exec python -m sglang.launch_server --model-path "${MODEL:-deepseek-ai/DeepSeek-V3}" --tp 8 \
    --moe-runner-backend triton --moe-autotune --moe-autotune-budget 120 "$@"
