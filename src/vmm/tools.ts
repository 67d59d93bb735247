/** Paths of the programs and files that running a guest takes. */
export interface VmmTools {
  qemu: string;
  kernel: string;
  /** The folder of the kernel's modules. */
  modules: string;
  busybox: string;
  mksquashfs: string;
  mke2fs: string;
  /** A C compiler that links statically. */
  cc: string;
  nft: string;
  ip: string;
}
