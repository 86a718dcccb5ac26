# Targets: `default`; `slim`, without extras; and `full`, with every runtime. See docs/image.md.
ARG BASE_IMAGE=python:3.11-slim-bookworm
# The same Python, for the machine that builds. Nothing runs in BASE_IMAGE, so nothing is emulated.
ARG BUILD_IMAGE=${BASE_IMAGE}

FROM ${BASE_IMAGE} AS base

# hadolint ignore=DL3029
FROM --platform=${BUILDPLATFORM:-linux} ${BUILD_IMAGE} AS tools
WORKDIR /source
COPY deploy/image/constraints.txt ./
ENV PATH=/tools/bin:$PATH PIP_CONSTRAINT=/source/constraints.txt PIP_NO_CACHE_DIR=1
# The slim Python images have no bytecode, and on a read-only root every start would compile it.
# hadolint ignore=DL3013,DL3042
RUN python3 -m venv /tools \
 && pip install --no-compile cmake nanobind ninja pip scikit-build-core \
 && PYTHONPYCACHEPREFIX=/root-files/opt/lodserve/bytecode python -m compileall -q \
    --invalidation-mode checked-hash \
    -x '/(site-packages|tests?|distutils|idlelib|lib2to3|pydoc_data|tkinter|turtledemo)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && mkdir /root-files/pipelines
ARG TARGETARCH
COPY deploy/image/install ./
RUN bash install compiler
COPY pyproject.toml ./

FROM tools AS dependencies
ARG TARGETARCH
RUN bash install dependencies

FROM dependencies AS models
ARG TARGETARCH
RUN bash install models

FROM models AS runtimes
ARG TARGETARCH
RUN bash install runtimes

FROM tools AS build
ARG TARGETARCH
ARG CMAKE_BUILD_PARALLEL_LEVEL
COPY --from=base /usr/include /base/usr/include
COPY --from=base /usr/local/include /base/usr/local/include
COPY . .
RUN bash install lodserve

FROM base AS runtime
ARG VERSION=0.1.0
LABEL org.opencontainers.image.title="lodserve" \
      org.opencontainers.image.description="A gRPC inference service for ARM edge boxes" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}"
ENV PATH=/opt/lodserve/bin:$PATH \
    PYTHONPATH=/opt/lodserve/lib \
    PYTHONPYCACHEPREFIX=/opt/lodserve/bytecode \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    LODSERVE_HOST=0.0.0.0 \
    LODSERVE_HEALTH_PORT=8003 \
    LODSERVE_PIPELINES=/pipelines
COPY --from=tools /root-files /
COPY --from=dependencies /opt/lodserve /opt/lodserve
USER 10001:10001
EXPOSE 8001 8002
# The health port needs no certificate, so this also works under mutual TLS.
HEALTHCHECK --interval=30s --timeout=15s --start-period=60s CMD ["sh", "-c", \
  "exec lodserve health --timeout 5 --no-tls --address localhost:$LODSERVE_HEALTH_PORT"]
ENTRYPOINT ["lodserve"]
CMD ["serve"]

FROM runtime AS slim
COPY --from=build /opt/lodserve /opt/lodserve

FROM runtime AS with-models
COPY --from=models /opt/lodserve /opt/lodserve

FROM with-models AS full
COPY --from=runtimes /opt/lodserve /opt/lodserve
COPY --from=build /opt/lodserve /opt/lodserve

# A build without --target makes the last stage.
FROM with-models AS default
COPY --from=build /opt/lodserve /opt/lodserve
