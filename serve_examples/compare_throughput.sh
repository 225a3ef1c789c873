#!/bin/sh
# vLLM's own throughput benchmark on MODEL: as stock vLLM runs it, then with the flag. Give it an
# MXFP4 checkpoint to compare kernels, or a bf16 one to see what quantizing gains.
#   serve_examples/compare_throughput.sh MODEL [OPTION OF vllm bench throughput]...
# Run by the slow tests, on a CPU.
set -eu
model=${1:?usage: compare_throughput.sh MODEL [OPTION]...}
shift
log=$(mktemp)
trap 'rm -f "$log"' EXIT

measure() {
    name=$1
    shift
    vllm bench throughput --model "$model" --dataset-name random --random-input-len 512 \
        --random-output-len 256 --num-prompts 64 --max-num-seqs 16 "$@" >"$log" 2>&1 ||
        { cat "$log" >&2 && exit 1; }
    echo "$name: $(grep '^Throughput:' "$log")"
}
measure "stock vLLM" "$@"
measure "mxfp4_linear" --quantization mxfp4_linear "$@"
