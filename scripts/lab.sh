#!/usr/bin/env bash
# The lab, for `npm run test:lab`, in the order that is quickest on two cores.
set -euo pipefail

vitest run --project lab --project lab-alone

# The guides leave a core free.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
vitest run --project lab-install >"$log" 2>&1 &
install=$!
status=0
npm run test:manual || status=$?
wait "$install" || status=$?
cat "$log"
[ "$status" = 0 ] || exit "$status"

npm run test:faults
npm run test:deployed
