#!/bin/sh
# Serves MODEL in MXFP4 with SGLang, at http://127.0.0.1:8000. Further options go to SGLang.
#   serve_examples/sglang.sh Qwen/Qwen3-8B
#   serve_examples/sglang.sh Qwen/Qwen3-235B-A22B --tp-size 8
# Run by scripts/test-sglang, with SmolLM2 on a CPU. Not run on any GPU.
set -eu
model=${1:?usage: sglang.sh MODEL [SGLANG OPTION]...}
shift
exec python3 -m sglang.launch_server --model-path "$model" --quantization mxfp4_linear \
    --host 127.0.0.1 --port 8000 "$@"
