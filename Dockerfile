# The service alone: no torch, and not root.
FROM python:3.12.12-slim-bookworm AS build
COPY . /src
RUN python -m venv /opt/trainwarden && /opt/trainwarden/bin/pip install --no-cache-dir "/src[postgres]"

FROM python:3.12.12-slim-bookworm
RUN useradd --uid 10001 --no-create-home trainwarden && install -d -o trainwarden /data
COPY --from=build /opt/trainwarden /opt/trainwarden
ENV PATH=/opt/trainwarden/bin:$PATH PYTHONUNBUFFERED=1 TRAINWARDEN_DIR=/data
USER 10001
EXPOSE 8765
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8765/healthz')"]
ENTRYPOINT ["trainwarden", "serve", "--host", "0.0.0.0"]
