// What `weft appliance build` makes, and what a host may count on when it boots that.
import { z } from 'zod';
import { lineSchema } from './names.js';

export const bootParts = ['kernel', 'initrd', 'root'] as const;

export const imageFiles = {
  kernel: 'vmlinuz',
  initrd: 'initrd.cpio',
  root: 'root.squashfs',
  description: 'image.json',
  contents: 'contents.txt',
  checksums: 'SHA256SUMS',
};

export const sha256Schema = z.string().regex(/^[0-9a-f]{64}$/, 'must be a SHA-256 in hex');

/** image.json, beside its format version. */
export const applianceImageSchema = z.object({
  version: lineSchema(64),
  node: lineSchema(64),
  sha256: z.object({ kernel: sha256Schema, initrd: sha256Schema, root: sha256Schema }),
});

export type ApplianceImage = z.output<typeof applianceImageSchema>;

/** Such as 1.2.0+3fa9c2d1. Two builds of one version differ in the second part. */
export function releaseName({ version, sha256 }: ApplianceImage): string {
  const digest = bootParts.reduce((sum, part) => sum ^ Number.parseInt(sha256[part].slice(0, 8), 16), 0) >>> 0;
  return `${version}+${digest.toString(16).padStart(8, '0')}`;
}

/** Hosts may be a release behind the image, so these stay as they are. */
export const applianceGuest = {
  command: '/sbin/weft-appliance',
  /** The bundle's files, in memory only. */
  configDir: '/etc/weft',
  dataDir: '/var/lib/weft',
  env: {
    /** NTP servers, with spaces between. Without any, the guest follows its host's clock. */
    timeServers: 'WEFT_TIME_SERVERS',
    /** Set if the cluster is on its host's loopback: the guest then routes 127.0.0.0/8, but for 127.0.0.1, to its host. */
    hostLoopback: 'WEFT_HOST_LOOPBACK',
    /** Set if the host has no KVM. */
    emulated: 'WEFT_EMULATED',
  },
};
