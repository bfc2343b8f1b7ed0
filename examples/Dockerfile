# Two images, built from the top of a checkout. `plugin` is for pods that share a volume:
#
#   pip wheel --no-deps --wheel-dir dist .
#   docker build -f examples/Dockerfile --target plugin -t moe-server:1 .
#
# They hold vLLM. For SGLang, add `--build-arg ENGINE_IMAGE=lmsysorg/sglang:v1.0.1` to each build.
#
# `baked` is for pods with no volume. On the kind of GPU that will serve, fill the folder `baked`
# by running `tune`, and then the server once. COMMAND is the server's.
#
#   run="docker run --gpus all --ipc host -v $PWD/baked:/var/lib/moe-autotune"
#   run="$run -e TRITON_CACHE_DIR=/var/lib/moe-autotune/triton"
#   run="$run -e VLLM_CACHE_ROOT=/var/lib/moe-autotune/vllm"
#   run="$run -e SGLANG_CACHE_DIR=/var/lib/moe-autotune/sglang"
#   run="$run -e FLASHINFER_WORKSPACE_BASE=/var/lib/moe-autotune/flashinfer moe-server:1"
#   $run moe-autotune tune -- COMMAND
#   $run COMMAND    # Add any flags that `tune` has printed, and stop it once it answers.
#   docker build -f examples/Dockerfile --target baked -t moe-server:1-baked .
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${ENGINE_IMAGE} AS plugin
COPY dist/moe_autotune-*.whl /tmp/
RUN pip install /tmp/moe_autotune-*.whl
ENV MOE_AUTOTUNE=1 MOE_AUTOTUNE_CACHE=/var/lib/moe-autotune/cache.msgpack
ENTRYPOINT []

FROM plugin AS baked
# The compile caches hold absolute paths, so the folder must be where it was when it was filled.
COPY baked /var/lib/moe-autotune
ENV MOE_AUTOTUNE_MODE=use \
    TRITON_CACHE_DIR=/var/lib/moe-autotune/triton \
    VLLM_CACHE_ROOT=/var/lib/moe-autotune/vllm \
    SGLANG_CACHE_DIR=/var/lib/moe-autotune/sglang \
    FLASHINFER_WORKSPACE_BASE=/var/lib/moe-autotune/flashinfer
