# The worker, for CPUs and NVIDIA GPUs alike: torch's wheel brings CUDA's libraries.
# From the repository's root: docker build -f workers/Dockerfile -t celeriac-worker .
FROM python:3.11-slim-bookworm

# g++ compiles the CPU kernels. It stays, for their libgomp and for Triton, which compiles at run time.
# Downloads are kept under the home folder, so that is where the model cache is mounted.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /cache celeriac \
    && install -d -o 10001 /files

# Leave out transformers for an image without torch.
ARG EXTRAS=transformers,sklearn,mlflow,onnx,s3
WORKDIR /src
COPY pyproject.toml hatch_build.py constraints.txt README.md ./
COPY api api
COPY cli cli
COPY core core
COPY migrations migrations
COPY workers workers
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install -c constraints.txt ".[worker,otel,${EXTRAS}]"
# pip goes on without kernels that fail to compile, which would make a slow image.
RUN [ "$(uname -m)" != x86_64 ] || ls /usr/local/lib/python3*/site-packages/celeriac_workers/kernels/*.so

COPY --chown=10001 models /models

# "utility" brings nvidia-smi, with which the worker finds its GPUs.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
WORKDIR /tmp
# tini reaps the processes that a killed replica leaves behind.
ENTRYPOINT ["tini", "--", "celeriac"]
CMD ["worker", "/models"]
