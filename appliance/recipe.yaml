# What `weft appliance build` takes from Debian. Each program comes with the shared libraries that it loads.
# The root also gets the files under root/, busybox's tools, Debian's public CAs, Node and Weft.
root:
  packages: [busybox-static, ca-certificates, chrony, etcd-server, nats-server, skopeo, util-linux]
  programs:
    - bin/busybox
    - bin/etcd
    - bin/flock
    - bin/setpriv
    - bin/skopeo
    - sbin/chronyd
    - sbin/nats-server

# The host package gets every program that `weft node run` looks for, and these files of theirs.
# Each line is a folder, and a pattern for the names in it.
host:
  files:
    lib/x86_64-linux-gnu/qemu: ^accel-tcg-x86_64
    share/qemu: \.(bin|rom)$
    share/seabios: ^bios
    include/x86_64-linux-musl: \.h$
    lib/x86_64-linux-musl: ^(crt1\.o|libc\.a)$
    lib/x86_64-linux-gnu/tcc: ^libtcc1\.a$
