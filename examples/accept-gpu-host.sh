#!/usr/bin/env bash
# accept-gpu-host.sh HOST
#
# Run as a cluster admin against an idle host. For each type of GPU, it boots as many one-GPU guests as the host has GPUs,
# twice, so that each is given, reset and given again; then one guest with all the whole cards. Each guest must see its
# NVIDIA devices, with all their BARs placed. It loads no driver, so it says nothing of CUDA.
set -euo pipefail
host=${1:?usage: accept-gpu-host.sh HOST}
vendor=${GPU_VENDOR:-0x10de}
name=accept-$$
export WEFT_PROJECT=$name

query() { node -e "const { items, status } = JSON.parse(fs.readFileSync(0)); console.log($1)"; }
gpus() { weft gpu ls -o json | query "items.filter((gpu) => gpu.host === '$host')$1"; }
remove_guests() { weft microvm ls -o json | query "items.map((vm) => vm.name).join(' ')" | xargs -r weft microvm rm --wait; }
clean_up() {
  remove_guests
  weft flavor rm "$name" || true
  weft project rm "$name"
}
require_healthy() {
  problems=$(gpus ".filter((gpu) => gpu.problem).map((gpu) => gpu.address + ': ' + gpu.problem).join('; ')")
  [ -z "$problems" ] || { echo "FAILED: $problems" >&2 && exit 1; }
}

# shellcheck disable=SC2016
probe='found=0
for device in /sys/bus/pci/devices/*; do
  [ "$(cat $device/vendor)" = "$1" ] || continue
  echo 1 > $device/enable || exit 1
  case $(cat $device/class) in 0x04* | 0x0680*) ;; *) found=$((found + 1)) ;; esac
done
echo "$found GPUs"; [ $found -ge "$2" ]'

boot() { # TYPE GPUS_EACH GUESTS
  weft flavor set "$name" --vcpu 2 --ram 1Gi --gpu "$2" --gpu-type "$1" >/dev/null
  weft microvm run probe --count "$3" --image busybox --flavor "$name" --host-selector "accept=$name" \
    --wait --timeout 15m -- sh -c "$probe" sh "$vendor" "$2" >/dev/null
  while weft microvm ls | grep -q Running; do sleep 1; done
  [ "$(weft microvm ls | grep -c Succeeded)" = "$3" ] || { weft microvm ls && echo FAILED >&2 && exit 1; }
  remove_guests
  require_healthy
  echo "ok: $3 x $2 $1"
}

require_healthy
types=$(gpus ".map((gpu) => gpu.type).join('\n')" | sort | uniq -c | grep '[a-z]') || { echo "FAILED: $host offers no GPU" >&2 && exit 1; }
weft project set "$name" >/dev/null
trap clean_up EXIT
weft host set "$host" --label "accept=$name" >/dev/null
while read -r count type <&3; do
  boot "$type" 1 "$count"
  boot "$type" 1 "$count"
  if [ "$count" -gt 1 ] && [[ $type != *-mig-* ]]; then boot "$type" "$count" 1; fi
done 3<<<"$types"
echo "$host passed"
