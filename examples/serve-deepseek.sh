#!/usr/bin/env bash
# DeepSeek-V2-Lite in bf16 on one GPU, with the settings in vLLM's own flag. Further arguments go to
# vLLM. The note on --moe-backend in serve-mixtral.sh holds here too.
exec vllm serve "${MODEL:-deepseek-ai/DeepSeek-V2-Lite-Chat}" --moe-backend triton \
    --additional-config '{"moe_autotune": {"budget": 120, "workload": "chat"}}' "$@"
