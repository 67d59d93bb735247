#!/usr/bin/env bash
# The lab, for `npm run test:lab`, in the order that is quickest on two cores.
set -euo pipefail

vitest run --project lab --project lab-alone

# The guides and the fault suite mostly wait, so the patient tests take the CPU that they leave.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
nice vitest run --project lab-patient >"$log" 2>&1 &
patient=$!
status=0
npm run test:manual && npm run test:faults || status=$?
wait "$patient" || status=$?
cat "$log"
[ "$status" = 0 ] || exit "$status"

npm run test:deployed
