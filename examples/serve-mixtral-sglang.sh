#!/usr/bin/env bash
# Mixtral-8x7B in bf16 on two 80 GB GPUs. Further arguments go to SGLang.
exec python -m sglang.launch_server --model-path "${MODEL:-mistralai/Mixtral-8x7B-Instruct-v0.1}" \
    --tp 2 --moe-autotune "$@"
