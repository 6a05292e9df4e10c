# The service and Ray's nodes. For NVIDIA GPUs, build with --build-arg EXTRAS=postgres,ray,gpu; the driver comes from the host.
FROM python:3.11-slim-bookworm

ARG EXTRAS=postgres,ray
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY whale whale
RUN pip install --no-cache-dir --constraint requirements.lock ".[${EXTRAS}]"

RUN useradd --create-home whale && install -d -o whale -m 700 /data
USER whale
WORKDIR /data
ENV WHALE_HOME=/data
VOLUME /data

EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz', timeout=4)"]
CMD ["whale", "serve", "--host", "0.0.0.0", "--port", "8000"]
