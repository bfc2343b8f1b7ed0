#!/usr/bin/env bash
# The engine's own serving benchmark, with the plugin off and on. It measures the whole server.
# The gains in the plugin's log and report are the MoE layer's, and are not the server's.
#
#   examples/ab.sh vllm mistralai/Mixtral-8x7B-Instruct-v0.1 -tp 2 --moe-backend triton
#   examples/ab.sh sglang deepseek-ai/DeepSeek-V3 --tp 8 --moe-runner-backend triton
#
# Further arguments go to the server, in every run. So if you select Triton, run this once more
# without that flag: the engine's own choice may beat both. A difference is real only if it is larger
# than the one between two runs of this script.
set -euo pipefail
[[ $# -ge 2 && $1 =~ ^(vllm|sglang)$ ]] || { echo "usage: $0 vllm|sglang MODEL [FLAG...]" >&2; exit 2; }
engine=$1 model=$2
shift 2
: "${INPUT:=1024}" "${OUTPUT:=256}" "${PROMPTS:=256}" "${CONCURRENCY:=32}" "${PORT:=8123}" "${OUT:=ab}"
url=http://127.0.0.1:$PORT
mkdir -p -- "$OUT"
export MOE_AUTOTUNE_CACHE=${MOE_AUTOTUNE_CACHE:-$OUT/cache.msgpack}

load=(--base-url "$url" --model "$model" --num-prompts "$PROMPTS" --max-concurrency "$CONCURRENCY"
    --random-input-len "$INPUT" --random-output-len "$OUTPUT")
if [[ $engine == vllm ]]; then
    serve=(vllm serve "$model")
    bench=(vllm bench serve --dataset-name random --ignore-eos --num-warmups "$CONCURRENCY")
else
    serve=(python -m sglang.launch_server --model-path "$model")
    # In SGLang 0.5.14 it is BENCH=sglang.bench_serving.
    bench=(python -m "${BENCH:-sglang.benchmark.server_traffic}" --backend sglang --output-file /dev/null
        --dataset-name random-ids --tokenize-prompt --random-range-ratio 1 --warmup-requests "$CONCURRENCY")
fi

is_up() { python -c 'import sys, urllib.request as u
u.build_opener(u.ProxyHandler({})).open(sys.argv[1], timeout=10)' "$url/health" 2>/dev/null; }
fail() { echo "$1" >&2; exit 1; }
server=
stop() { [[ -z $server ]] || { kill "$server" && wait "$server"; } 2>/dev/null || true; server=; }
trap stop EXIT

# `learn` lets the plugin see traffic of this kind, on other prompts than those that are timed.
for run in learn:1:1 off:0:2 on:1:2; do
    IFS=: read -r name switch seed <<<"$run"
    echo "== $name"
    ! is_up || fail "a server answers on port $PORT already; set PORT"
    log=$OUT/$name-server.log
    MOE_AUTOTUNE=$switch "${serve[@]}" "$@" --host 127.0.0.1 --port "$PORT" >"$log" 2>&1 &
    server=$!
    until is_up; do
        kill -0 "$server" 2>/dev/null || fail "the server did not start; see $log"
        sleep 2
    done
    grep -o 'moe-autotune: .*' "$log" || true
    "${bench[@]}" "${load[@]}" --seed "$seed" >"$OUT/$name.txt" 2>&1 || fail "see $OUT/$name.txt"
    grep -Eq "^Successful requests: +$PROMPTS\b" "$OUT/$name.txt" || fail "requests failed; see $OUT/$name.txt"
    stop
done

if [[ ${TRITON_INTERPRET-} == 1 ]]; then
    echo "Both runs passed, on Triton's interpreter. Their timings say nothing of a GPU."
    exit
fi
for name in off on; do
    echo "== The whole server, plugin $name"
    grep -E '^(Output token throughput|Median (TTFT|TPOT))' "$OUT/$name.txt"
done
