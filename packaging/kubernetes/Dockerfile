# From the top of the checkout, after `make build` on Debian 12 or older:
#   docker build -f packaging/kubernetes/Dockerfile -t dropsleuth:0.1.0 target/release
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends libelf1 ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY dropsleuth /usr/local/bin/
ENTRYPOINT ["dropsleuth"]
