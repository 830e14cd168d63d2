#!/usr/bin/env bash
# checked_nvcc.sh warn|fail NVCC...
# Runs an nvcc command line and watches for two things that ptxas only mentions: values in local
# memory, spilled or not, and wgmma instructions that it serialised. Either ruins a kernel's speed.
# They fail our own builds; a user with another nvcc should still get a working library.
set -u
on_finding=$1
shift
report=$("$@" -Xptxas=-warn-spills,-warn-lmem-usage 2>&1)
status=$?
[ -z "$report" ] || echo "$report" >&2
[ "$status" -eq 0 ] || exit "$status"
if grep -qE 'spilled to local memory|Local memory used|Potential Performance Loss|\(C75[0-9]{2}\)' <<<"$report"; then
  echo "torch_ops: a kernel uses local memory or has its wgmma serialised (see above)" >&2
  [ "$on_finding" = warn ] || exit 1
fi
