# Builds hostel's image from this checkout:
#
#     podman build -t registry.example/hostel:0.1.0 .
#
# Without AWS, the build is quicker and the image smaller:
#
#     --build-arg CARGO_FLAGS=--no-default-features --build-arg NODE_PACKAGES=

# The binary runs against the second image's glibc, so both must be of one Debian release.
ARG BUILDER=rust:1.95-bookworm
ARG BASE=debian:bookworm-slim

FROM ${BUILDER} AS build
ARG CARGO_FLAGS=
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
COPY charts charts
RUN cargo build --locked --release --package hostel --bins ${CARGO_FLAGS}

FROM ${BASE}
# The Ignition server hands these to EC2 machines.
ARG NODE_PACKAGES="busybox-static containerd nftables"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates ${NODE_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*
COPY LICENSE /usr/share/doc/hostel/LICENSE
COPY --from=build /source/target/release/hostel /source/target/release/hostel-node /usr/local/bin/
# A number, so that a kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/hostel"]
