# Build from the repository's root: docker build --file docker/Dockerfile --tag ndwire .

# Any Debian or Ubuntu whose python3 is 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/ndwire
WORKDIR /source
COPY . .
RUN /opt/ndwire/bin/pip install --no-cache-dir --constraint constraints.txt '.[cluster,jit,onnx,storage,tracing]' \
    && install --mode=644 docker/healthcheck.py /opt/ndwire/

FROM python
RUN groupadd --gid 10001 ndwire \
    && useradd --uid 10001 --gid 10001 --no-log-init --create-home ndwire \
    && install --directory --owner=ndwire --group=ndwire /var/lib/ndwire
COPY --from=build /opt/ndwire /opt/ndwire
# Off loopback, the server will not start without tokens, mutual TLS or --insecure.
ENV PATH=/opt/ndwire/bin:$PATH \
    NDWIRE_LISTEN=0.0.0.0:50051 \
    NDWIRE_LANE_LISTEN=:50052 \
    NDWIRE_HTTP=0.0.0.0:9464 \
    NDWIRE_DATA_DIR=/var/lib/ndwire \
    NDWIRE_DEVICES=cpu
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/ndwire
VOLUME /var/lib/ndwire
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD ["python", "/opt/ndwire/healthcheck.py"]
ENTRYPOINT ["ndwire"]
CMD ["serve"]
