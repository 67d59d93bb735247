#!/bin/busybox sh
# Process 1 of every guest. It stays in the initramfs, out of the reach of the image's files, and talks to the host in
# lines over a virtio-serial port. A guest may outlive the release that booted it, so each line starts with a version.
#
#   host to guest   weft1 status | run BASE64_SCRIPT end | stop | poweroff
#   guest to host   weft1 waiting | running | ready | exited CODE | failed REASON
/bin/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
stty -opost

while read -r module; do
  # Only a guest with GPUs has a PCI bus.
  case $module in virtio_pci*) [ -e /sys/bus/pci/devices/0000:00:00.0 ] || continue ;; esac
  insmod "/modules/$module"
done </modules/order
rm -rf /modules

# The port appears a moment after its driver has loaded.
until [ -c /dev/vport*p1 ]; do usleep 5000; done
command exec 3<>"$(echo /dev/vport*p1)" || poweroff -f

# The state is kept in a file, so that a host that reconnects can ask again.
say() {
  echo "weft1 $*" >/state.new && mv /state.new /state
  echo "weft1 $*" >&3
}

# Setting a terminal's mode waits until its output is sent.
drain_console() {
  stty -F /dev/console -opost
}

mount_root() {
  mount -t squashfs -o ro /dev/vda /image &&
    mount -t ext4 -o noinit_itable /dev/vdb /scratch &&
    mkdir -p /scratch/upper /scratch/work &&
    mount -t overlay -o lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work overlay /root &&
    cd /root &&
    mkdir -p proc sys dev run etc /dev/pts /dev/shm &&
    mount -t proc proc proc &&
    mount -t sysfs sysfs sys &&
    mount -t devtmpfs devtmpfs dev &&
    mount -t devpts devpts dev/pts &&
    mount -t tmpfs -o mode=1777 shm dev/shm &&
    mount -t tmpfs -o mode=755 run run &&
    ln -s /proc/self/fd /dev/fd &&
    ln -s fd/0 /dev/stdin && ln -s fd/1 /dev/stdout && ln -s fd/2 /dev/stderr &&
    # The image becomes the top of the mount tree. Our own / stays the initramfs, and the image is "."
    mount --move . /
}

start_network() {
  ip link set lo up && ip link set eth0 up && ip address add 10.0.2.15/24 dev eth0 && ip route add default via 10.0.2.2
}

# busybox's chroot would prefer its own applets to the image's programs, so it is given a full path.
find_program() {
  case $1 in */*) echo "$1" && return ;; esac
  local IFS=:
  for folder in $search_path; do
    if [ -f ".$folder/$1" ] || [ -L ".$folder/$1" ]; then echo "$folder/$1" && return; fi
  done
  return 1
}

# On all addresses, or on the guest's own. A port on its loopback cannot be published.
listens() {
  grep -qsE "^ *[0-9]+: (0+|(0+FFFF0000)?0F02000A):$(printf %04X "$1") [0-9A-F:]+ 0A " /proc/net/tcp /proc/net/tcp6
}

announce_ready() {
  local tries=0
  for port in $ports; do
    until listens "$port"; do
      if [ $((tries += 1)) -lt 100 ]; then usleep 50000; else sleep 1; fi
    done
  done
  say ready
}

become_command() {
  read -r pid _ </proc/self/stat
  echo "$pid" >/command.pid
  with_env /bin/setsid /bin/chroot . "$program" "$@" </dev/null 2>&4 3>&- 4>&-
}

# The script sets $name, $ports, $search_path and the command, and defines with_env.
run() {
  read -r _ || return
  . /script
  hostname "$name"
  [ -s etc/hosts ] || printf '127.0.0.1 localhost %s\n::1 localhost\n' "$name" >etc/hosts
  if program=$(find_program "$1"); then
    shift
    say running
    announce_ready &
    (become_command "$@")
    code=$?
    kill $! && wait $!
    # The grace time of a stop is for the whole group, such as a server under a shell.
    while [ -e /stopping ] && kill -0 "-$(cat /command.pid)"; do usleep 50000; done
  else
    echo "weft: $1: no such program in the image"
    code=127
  fi
  drain_console
  say exited "$code"
}

serve() {
  while :; do
    # Reading gives end-of-file while no daemon is connected.
    read -r version verb argument last <&3 || { usleep 200000; continue; }
    [ "$version" = weft1 ] || continue
    case $verb in
      status) cat /state >&3 ;;
      run) [ ! -e /script ] && [ "$last" = end ] && echo "$argument" | base64 -d >/script && echo go ;;
      stop)
        : >/stopping
        if [ -s /command.pid ]; then kill -TERM "-$(cat /command.pid)"; else say exited 143; fi
        ;;
      poweroff)
        kill -KILL -1
        sync
        echo 0 >/proc/sys/kernel/printk
        mount -o remount,ro /scratch
        poweroff -f
        ;;
    esac
  done
}

if ! mount_root; then
  say failed cannot mount the image and the scratch disk
elif ! start_network; then
  say failed cannot start the network
else
  say waiting
fi

# From here on, the shell's own word on how a process died stays out of the tenant's log.
exec 4>&2 2>/dev/null
# A pipeline, because the shell makes a background job ignore SIGINT and SIGQUIT, and the command would inherit that.
serve | run
