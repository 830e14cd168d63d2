#!/usr/bin/env bash
# Compiles the portable kernels for the oldest and the newest GPU that nvcc knows. The default build
# covers those in between. It makes device code only, unoptimised, and keeps none.
set -euo pipefail
cd "$(dirname "$0")/.."
nvcc=${CUDA_HOME:+$CUDA_HOME/bin/}nvcc
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

# Warnings count, since launch bounds that a GPU cannot meet are only that.
for source in $(find csrc -name '*.cu' ! -path '*/sm90/instance.cu'); do
  for target in $("$nvcc" --list-gpu-code | sort -V | sed -n '1p;$p'); do
    echo "-arch=$target $source -o $out/$target-${source//\//-}.cubin"
  done
done | xargs -P "$(nproc)" -L 1 "$nvcc" -cubin -Ofc=max -std=c++20 -Werror all-warnings -Iinclude -Icsrc
