# Runs allreduce.c in two containers that share only a network, so its ranks meet over tcp.
# From the top of a checkout:
#
#     docker compose -f examples/compose.yaml up --build
#
# The containers need no device, capability or published port.
name: rdmaproxy-allreduce

x-rank: &rank
  build:
    context: ..
    dockerfile_inline: |
      FROM debian:bookworm AS build
      RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev make cmake pkgconf
      COPY . /source
      RUN cmake -S /source -B /build -DRDMAPROXY_BUILD_TESTS=OFF && cmake --build /build --target allreduce
      FROM debian:bookworm-slim
      COPY --from=build /build/bin/allreduce /usr/local/bin/
      USER nobody

services:
  alpha:
    <<: *rank
    command: allreduce 0 alpha:7471 beta:7471
  beta:
    <<: *rank
    command: allreduce 1 alpha:7471 beta:7471
