#!/bin/bash
# watchdog.sh UNTIL_MS COMMAND...
#
# Runs one guest for as long as its lease lasts, apart from the node daemon, which may die or freeze. Times are on the
# clock of /proc/uptime, which never jumps. The daemon extends the lease by writing a later time, and a newline, to this
# process's descriptor 5. While it waits it touches no disk and starts no process, so neither can hold it up.
lease_ends=$1
shift
exec 5<> <(:)

lease_holds() {
  read -r uptime _ </proc/uptime
  ((left = lease_ends - 10#${uptime/./} * 10, left > 0))
}

lease_holds || exit 1
# However this script ends, the kernel then kills the guest.
setpriv --pdeathsig KILL "$@" <&0 5>&- &
guest=$!
exec 0<&- 3>&-

while lease_holds; do
  if ! kill -0 "$guest" 2>/dev/null; then
    echo 'weft-watchdog: the guest ended by itself'
    exit 0
  fi
  printf -v pause '0.%03d' $((left < 200 ? left : 200))
  if read -r -t "$pause" later <&5 && [[ $later =~ ^[1-9][0-9]*$ ]] && ((later > lease_ends)); then lease_ends=$later; fi
done
# A QEMU that its guest has taken over could have cleared the kernel's signal.
exec 2>/dev/null
kill -KILL %%
exit 1
