import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { addressNumber, addressText, rangeOf } from '../resources/ipv4.js';
import { portSchema } from '../resources/names.js';
import { readState, writeState } from '../runtime/files.js';
import { bootId, isAlive } from '../runtime/processes.js';
import { guestsFolder, listGuestUids, readGuestRecord } from './guest-record.js';

const LEASE_FILE = 'network.json';

const leaseSchema = z.object({
  bridge: z.string(),
  subnet: z.string(),
  address: z.ipv4(),
  project: z.string(),
  /** Tells this holder's connections from those of the address's earlier holders. */
  mark: z.int().min(1),
  ports: z.array(z.object({ guest: portSchema, host: portSchema })),
  /** A replica's port, which the daemon may reach. */
  served: portSchema.optional(),
});

/** A guest's place on the bridge. */
export type Lease = z.output<typeof leaseSchema>;

/** A reboot takes every tap and rule with it, so a lease counts only for the boot that wrote it. */
async function readLease(dir: string): Promise<Lease | undefined> {
  const saved = await readState(join(dir, LEASE_FILE), z.object({ bootId: z.string(), lease: leaseSchema }));
  return saved?.bootId === bootId() ? saved.lease : undefined;
}

export function writeLease(dir: string, lease: Lease): Promise<void> {
  return writeState(join(dir, LEASE_FILE), { bootId: bootId(), lease });
}

export function removeLease(dir: string): Promise<void> {
  return rm(join(dir, LEASE_FILE), { force: true });
}

/** Those of the guests that run, by folder. It clears all others, and throws if one is not on the bridge `wanted`. */
export async function liveLeases(
  nodeDir: string,
  wanted: Pick<Lease, 'bridge' | 'subnet'> | undefined,
): Promise<Map<string, Lease>> {
  const leases = new Map<string, Lease>();
  for (const uid of await listGuestUids(nodeDir)) {
    const dir = join(guestsFolder(nodeDir), uid);
    const [lease, record] = await Promise.all([readLease(dir), readGuestRecord(dir)]);
    if (!lease) continue;
    if (!record?.process || !isAlive(record.process)) await removeLease(dir);
    else if (lease.bridge === wanted?.bridge && lease.subnet === wanted.subnet) leases.set(dir, lease);
    else
      throw new WeftError(
        'conflict',
        `guests are running on ${lease.bridge}, in ${lease.subnet}: drain this host before you change the network's mode, bridge or subnet`,
      );
  }
  return leases;
}

/** The host's own address on the bridge. */
export function gatewayOf(subnet: string): string {
  return addressText(rangeOf(subnet).first + 1);
}

/** Searches from a place that `draw` (0 to 1) picks, so that an address is seldom used again soon. */
export function freeAddress(subnet: string, taken: ReadonlySet<string>, draw: number): string | undefined {
  const { first, last } = rangeOf(subnet);
  const count = last - first - 2;
  for (let step = 0; step < count; step++) {
    const address = addressText(first + 2 + ((Math.floor(draw * count) + step) % count));
    if (!taken.has(address)) return address;
  }
  return undefined;
}

/** An address always has the same MAC, so no neighbour's cache is ever wrong. */
export function macOf(address: string): string {
  return `02:77:${address
    .split('.')
    .map((byte) => Number(byte).toString(16).padStart(2, '0'))
    .join(':')}`;
}

export function tapOf(bridge: string, address: string): string {
  return `${bridge}-${(addressNumber(address) % 0x10000).toString(16).padStart(4, '0')}`;
}
