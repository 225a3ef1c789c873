#!/bin/sh
# Serves MODEL on eight MI355X with tensor parallelism. Further options go to vLLM.
#   serve_examples/eight_mi355x.sh meta-llama/Llama-3.1-405B-Instruct
# Not run: we have no MI355X. The tests run tensor parallelism on two CPU ranks.
set -eu
model=${1:?usage: eight_mi355x.sh MODEL [VLLM OPTION]...}
shift
# Finds a shard that cannot run before hundreds of gigabytes are downloaded.
mxfp4 check "$model" --device mi355x --tp 8
exec vllm serve "$model" --quantization mxfp4_linear --tensor-parallel-size 8 --host 127.0.0.1 "$@"
