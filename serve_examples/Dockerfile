# AMD's vLLM image with this package. Choose a tag that holds vLLM 0.22 or 0.35. From the top folder:
#   docker build -f serve_examples/Dockerfile --build-arg BASE=rocm/vllm:TAG -t mxfp4-linear .
#   docker run --device /dev/kfd --device /dev/dri --group-add video --ipc host --network host \
#       -v ~/.cache/huggingface:/root/.cache/huggingface mxfp4-linear MODEL
# Not built or run.
ARG BASE=rocm/vllm:latest
FROM ${BASE}
WORKDIR /opt/mxfp4-linear
COPY pyproject.toml README.md ./
COPY configs configs
COPY mxfp4_linear mxfp4_linear
COPY weight_tools weight_tools
# The constraints make pip fail where it would replace one of the image's ROCm builds.
RUN pip list --format freeze | grep -iE '^(torch|.*triton|vllm)' > /tmp/keep.txt \
    && pip install --no-cache-dir --constraint /tmp/keep.txt .
WORKDIR /root
ENTRYPOINT ["vllm", "serve", "--quantization", "mxfp4_linear", "--host", "127.0.0.1"]
