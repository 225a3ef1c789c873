# vLLM's ROCm image with this package. From the top folder:
#   docker build -f serve_examples/Dockerfile -t mxfp4-linear .
#   docker run --device /dev/kfd --device /dev/dri --group-add video --ipc host --network host \
#       -v ~/.cache/huggingface:/root/.cache/huggingface mxfp4-linear MODEL
# --build-arg BASE=... takes any image with vLLM 0.22 or newer. Not built or run.
ARG BASE=vllm/vllm-openai-rocm:v0.36.0
FROM ${BASE}
WORKDIR /opt/mxfp4-linear
COPY pyproject.toml README.md ./
COPY configs configs
COPY mxfp4_linear mxfp4_linear
COPY weight_tools weight_tools
# The constraints make pip fail where it would replace anything that the image came with.
RUN python3 -m pip list --format freeze > /tmp/keep.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/keep.txt .
WORKDIR /root
RUN python3 -m mxfp4_linear.integrations.vllm
ENTRYPOINT ["vllm", "serve", "--quantization", "mxfp4_linear", "--host", "127.0.0.1"]
