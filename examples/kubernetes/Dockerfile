# The image of the driver and of its workers. In a clone of the repository:
#   docker build -f examples/kubernetes/Dockerfile -t IMAGE .
# torch's wheels bring CUDA's libraries, and the node brings the GPU's driver.
FROM python:3.11-slim-bookworm

# Triton compiles a launcher for each kernel, and NCCL reaches InfiniBand through ibverbs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential bubblewrap ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY configs /src/configs
COPY rlmesh /src/rlmesh
RUN pip install --no-cache-dir "/src[kubernetes]" \
    && pip install --no-cache-dir --no-deps torchstore==0.1.2 pygtrie \
    && rm -rf /src

# Some clusters mount the GPU's driver here, and leave it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PYTHONUNBUFFERED=1
