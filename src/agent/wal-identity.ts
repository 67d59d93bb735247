// etcd answers no call without a quorum, so who a data folder belongs to is read from the head of its log.

import { open, readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { codeOf, WeftError } from '../resources/errors.js';

export interface Identity {
  clusterId: string;
  memberId: string;
}

const METADATA_RECORD = 1n;

/** The numbers and byte strings of a protobuf message, by field. */
function fieldsOf(message: Buffer): Map<number, bigint | Buffer> {
  const fields = new Map<number, bigint | Buffer>();
  let at = 0;
  const varint = (): bigint => {
    let value = 0n;
    for (let shift = 0n; ; shift += 7n) {
      const byte = message.readUInt8(at++);
      value |= BigInt(byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
  };
  while (at < message.length) {
    const [tag, value] = [Number(varint()), varint()];
    const length = (tag & 7) === 2 ? Number(value) : 0;
    fields.set(tag >> 3, (tag & 7) === 2 ? message.subarray(at, at + length) : value);
    at += length;
  }
  return fields;
}

/** Each file of the log begins with a checksum record and then the metadata. A record is padded to eight bytes. */
function identityIn(head: Buffer): Identity | undefined {
  try {
    const second = 8 + Math.ceil(head.readUInt32LE(0) / 8) * 8;
    const record = fieldsOf(head.subarray(second + 8, second + 8 + head.readUInt32LE(second)));
    const data = record.get(3);
    if (record.get(1) !== METADATA_RECORD || !Buffer.isBuffer(data)) return undefined;
    const metadata = fieldsOf(data);
    const [member, cluster] = [metadata.get(1), metadata.get(2)];
    return member && cluster ? { memberId: String(member), clusterId: String(cluster) } : undefined;
  } catch {
    return undefined;
  }
}

/** Undefined if etcd has no data in `etcdDir`. */
export async function readIdentity(etcdDir: string): Promise<Identity | undefined> {
  const dir = join(etcdDir, 'member', 'wal');
  const names = await readdir(dir).catch((error) => (codeOf(error) === 'ENOENT' ? [] : Promise.reject(error)));
  const [oldest] = names.filter((name) => name.endsWith('.wal')).sort();
  if (oldest === undefined) return undefined;
  const file = await open(join(dir, oldest), 'r');
  const { buffer } = await file.read(Buffer.alloc(256), 0, 256, 0).finally(() => file.close());
  const identity = identityIn(buffer);
  if (identity) return identity;
  throw new WeftError(
    'environment',
    `${join(dir, oldest)} is damaged: replace this appliance's disk, as docs/recovery.md describes`,
  );
}
