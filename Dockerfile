FROM python:3.15-slim AS build
RUN python -m venv /opt/observer
COPY pyproject.toml README.md /source/
COPY migrations /source/migrations
COPY observer /source/observer
COPY server /source/server
# bcrypt is for deploy/prometheus/write_web_config.py.
RUN /opt/observer/bin/pip install --no-cache-dir "/source[postgres]" "bcrypt>=5.1"

FROM python:3.15-slim
RUN useradd --uid 10001 --user-group --no-create-home observer \
    && install -d -o observer -g observer -m 700 /data
COPY --from=build /opt/observer /opt/observer
ENV PATH=/opt/observer/bin:$PATH OBSERVER_HOST=0.0.0.0 OBSERVER_DIR=/data
USER 10001:10001
VOLUME /data
EXPOSE 8470
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h, os, sys; c = h.HTTPConnection('127.0.0.1', int(os.environ.get('OBSERVER_PORT') or 8470)); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["observer"]
CMD ["serve"]
