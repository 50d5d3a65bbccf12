# Every role that loads no model: gateway, keeper, Flower and migrate. It has no torch.
# From the repository's root: docker build -f api/Dockerfile -t celeriac-gateway .
FROM python:3.11-slim-bookworm

# A new volume gets the owner of the folder that it is mounted on, here /files.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 celeriac \
    && install -d -o 10001 /files

WORKDIR /src
COPY pyproject.toml hatch_build.py constraints.txt README.md ./
COPY api api
COPY cli cli
COPY core core
COPY migrations migrations
COPY workers workers
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install -c constraints.txt ".[gateway,worker,postgres,s3,otel]"

# The gateway reads the manifests, so that it takes jobs for models that have no worker yet.
COPY --chown=10001 models /models

USER 10001
WORKDIR /tmp
EXPOSE 8000
ENTRYPOINT ["tini", "--", "celeriac"]
CMD ["gateway", "/models", "--host", "0.0.0.0"]
