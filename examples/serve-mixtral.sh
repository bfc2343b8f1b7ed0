#!/usr/bin/env bash
# Mixtral-8x7B in bf16 on two 80 GB GPUs. Further arguments go to vLLM.
#
# On an A100 or L40S, Triton is vLLM's own choice. On an H100 or H200 it is FlashInfer, which may be
# faster than even a tuned Triton kernel: compare with a run that lacks --moe-backend.
MOE_AUTOTUNE=1 exec vllm serve "${MODEL:-mistralai/Mixtral-8x7B-Instruct-v0.1}" \
    --tensor-parallel-size 2 --moe-backend triton "$@"
