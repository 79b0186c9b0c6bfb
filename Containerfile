# Builds hostel's image from this checkout:
#
#     podman build -t registry.example/hostel:0.1.0 .
#
# Without AWS, the build is quicker and the image smaller:
#
#     --build-arg CARGO_FLAGS=--no-default-features --build-arg NODE_PACKAGES= --build-arg CONTAINERD_SUITE= --build-arg ARM64=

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
# What arm64 instances get from an operator on amd64.
ARG ARM64=yes
COPY scripts scripts
RUN mkdir /out && cp target/release/hostel target/release/hostel-node /out \
    && if [ -n "${ARM64}" ] && [ "$(uname -m)" = x86_64 ]; then scripts/arm64-programs /out/hostel-arm64; fi

# No stable Debian has containerd 2. The last command fails if this one needs a later C library.
FROM ${BASE} AS containerd
ARG CONTAINERD_SUITE=forky
WORKDIR /programs
RUN if [ -n "${CONTAINERD_SUITE}" ]; then \
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -v -m 1 security) \
        && echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror} ${CONTAINERD_SUITE} main" >/tmp/source.list \
        && set -- -o Dir::Etc::SourceList=/tmp/source.list -o Dir::Etc::SourceParts=- \
        && apt-get "$@" update \
        && (cd /tmp && apt-get "$@" download containerd && dpkg-deb --extract containerd_*.deb root) \
        && cp /tmp/root/usr/bin/containerd /tmp/root/usr/bin/containerd-shim-runc-v2 /tmp/root/usr/bin/ctr . \
        && ./containerd --version; \
    fi

FROM ${BASE}
# The Ignition server hands these to EC2 machines.
ARG NODE_PACKAGES="busybox-static nftables"
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tzdata ${NODE_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*
COPY --from=containerd /programs/ /usr/local/bin/
COPY LICENSE /usr/share/doc/hostel/LICENSE
COPY --from=build /out/ /usr/local/bin/
# A number, so that a kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/hostel"]
