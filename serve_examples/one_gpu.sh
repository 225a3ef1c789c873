#!/bin/sh
# Serves MODEL in MXFP4 on one GPU, at http://127.0.0.1:8000. Further options go to vLLM.
#   serve_examples/one_gpu.sh Qwen/Qwen3-8B
# Run by the tests, on a CPU.
set -eu
model=${1:?usage: one_gpu.sh MODEL [VLLM OPTION]...}
shift
exec vllm serve "$model" --quantization mxfp4_linear --host 127.0.0.1 "$@"
