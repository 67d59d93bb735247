/** Programs or files that come together, from PATH or from a few Debian packages. */
export interface Bundle {
  /** Its folder in the cache. */
  name: string;
  packages: readonly string[];
  /** Whether `packages` only point at the real ones. */
  metapackages?: boolean;
  /** Whether to fetch shared libraries too. */
  libraries?: boolean;
  /** Programs by name. Each is a shell command line, in which $root is the unpacked tree. Arguments go last, or at "$@". */
  programs: Readonly<Record<string, string>>;
  /** What to do where apt cannot help. */
  elsewhere: string;
}

export const etcdBundle: Bundle = {
  name: 'etcd',
  packages: ['etcd-server'],
  programs: { etcd: '"$root/usr/bin/etcd"' },
  elsewhere: 'install etcd 3.4 or later, and put it on PATH',
};

export const qemuBundle: Bundle = {
  name: 'qemu',
  packages: ['qemu-system-x86', 'qemu-system-common', 'qemu-system-data', 'seabios'],
  libraries: true,
  programs: {
    'qemu-system-x86_64':
      'env QEMU_MODULE_DIR="$root/usr/lib/x86_64-linux-gnu/qemu" "$root/usr/bin/qemu-system-x86_64"' +
      ' -L "$root/usr/share/qemu" -L "$root/usr/share/seabios"',
  },
  elsewhere: 'install QEMU 7.2 or later, and put qemu-system-x86_64 on PATH',
};

export const squashfsBundle: Bundle = {
  name: 'squashfs-tools',
  packages: ['squashfs-tools'],
  libraries: true,
  programs: { mksquashfs: '"$root/usr/bin/mksquashfs"' },
  elsewhere: 'install squashfs-tools',
};

export const e2fsBundle: Bundle = {
  // A folder of the plain name may be in the cache without debugfs.
  name: 'e2fsprogs-2',
  packages: ['e2fsprogs'],
  libraries: true,
  programs: { mke2fs: '"$root/sbin/mke2fs"', debugfs: '"$root/sbin/debugfs"' },
  elsewhere: 'install e2fsprogs',
};

function oneProgram(name: string, path: string, elsewhere = `install ${name}`): Bundle {
  const programs = { [path.slice(path.lastIndexOf('/') + 1)]: `"$root/${path}"` };
  return { name, packages: [name], libraries: true, programs, elsewhere };
}

export const natsBundle = oneProgram('nats-server', 'usr/sbin/nats-server', 'install nats-server 2.9 or later');
export const skopeoBundle = oneProgram('skopeo', 'usr/bin/skopeo');
export const zstdBundle = oneProgram('zstd', 'usr/bin/zstd');
export const nftablesBundle = oneProgram('nftables', 'usr/sbin/nft');
export const iprouteBundle = oneProgram('iproute2', 'bin/ip');

const musl = '"$root"/usr/lib/x86_64-linux-musl';

/** A C compiler and library in 2 MB, which build the guests' init in a moment. */
export const compilerBundle: Bundle = {
  name: 'tcc',
  packages: ['tcc', 'musl-dev'],
  programs: {
    'musl-tcc':
      '"$root/usr/bin/tcc" -nostdinc -nostdlib -I "$root/usr/include/x86_64-linux-musl"' +
      ` ${musl}/crt1.o "$@" ${musl}/libc.a "$root/usr/lib/x86_64-linux-gnu/tcc/libtcc1.a"`,
  },
  elsewhere: 'install a C compiler, as cc, that can link statically',
};

export const kernelBundle: Bundle = {
  name: 'kernel',
  packages: ['linux-image-cloud-amd64'],
  metapackages: true,
  programs: {},
  elsewhere: 'set WEFT_KERNEL to an x86-64 Linux kernel with virtio, and WEFT_KERNEL_MODULES to its modules folder',
};

export const busyboxBundle: Bundle = {
  name: 'busybox',
  packages: ['busybox-static'],
  programs: {},
  elsewhere: 'set WEFT_BUSYBOX to a statically linked x86-64 busybox',
};
