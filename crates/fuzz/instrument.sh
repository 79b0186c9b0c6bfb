#!/usr/bin/env bash
# Cargo's wrapper around rustc for the workspace's own crates: adds the counters that guide libFuzzer.
exec "$@" -C passes=sancov-module \
    -C llvm-args=-sanitizer-coverage-level=3 \
    -C llvm-args=-sanitizer-coverage-inline-8bit-counters \
    -C llvm-args=-sanitizer-coverage-pc-table \
    -C llvm-args=-sanitizer-coverage-trace-compares
