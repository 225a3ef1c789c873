#!/bin/sh
# Serves MODEL on several machines: tensor parallel inside each, pipeline parallel across them.
# Every machine needs this package, vLLM, Ray and the model. Ray trusts whoever can reach it, so
# use a private network, and set VLLM_HOST_IP to each machine's own address there.
#   on the first:  serve_examples/ray_cluster.sh head
#   on each other: serve_examples/ray_cluster.sh join HEAD_ADDRESS
#   on the first:  serve_examples/ray_cluster.sh serve MODEL MACHINES GPUS_EACH [VLLM OPTION]...
# Not run on several machines. The tests run vLLM's Ray backend on two CPU ranks of one.
set -eu
: "${VLLM_HOST_IP:?set it to the address of this machine on the private network}"
case ${1:-}:$# in
head:1) exec ray start --head --node-ip-address "$VLLM_HOST_IP" --port 6379 --disable-usage-stats ;;
join:2) exec ray start --address "$2:6379" --node-ip-address "$VLLM_HOST_IP" ;;
serve:[4-9] | serve:??)
    model=$2 machines=$3 gpus=$4
    shift 4
    exec vllm serve "$model" --quantization mxfp4_linear --distributed-executor-backend ray \
        --pipeline-parallel-size "$machines" --tensor-parallel-size "$gpus" --host 127.0.0.1 "$@"
    ;;
*) echo "usage: $0 head | join HEAD_ADDRESS | serve MODEL MACHINES GPUS_EACH" >&2 && exit 2 ;;
esac
