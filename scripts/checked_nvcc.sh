#!/usr/bin/env bash
# Runs an nvcc command line and watches for two things that ptxas only mentions: registers spilled
# to memory, and wgmma instructions that it serialised. Either ruins a kernel's speed.
# With TORCH_OPS_STRICT_BUILD=1 they fail the build; a user with another nvcc gets a warning.
set -u
report=$("$@" -Xptxas=-warn-spills 2>&1)
status=$?
[ -z "$report" ] || echo "$report" >&2
[ "$status" -eq 0 ] || exit "$status"
if grep -qE 'spilled to local memory|Potential Performance Loss|\(C75[0-9]{2}\)' <<<"$report"; then
  echo "torch_ops: a kernel spills registers or has its wgmma serialised (see above)" >&2
  [ "${TORCH_OPS_STRICT_BUILD:-0}" = 0 ] || exit 1
fi
