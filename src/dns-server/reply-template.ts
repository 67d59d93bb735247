// What the codec made for one query, and the ways to fit it to another.
import type { Rcode } from './answer.js';
import { HEADER_BYTES, type Reply } from './wire.js';

/** Where the fields of an SRV record are, if its name is a pointer. */
const SRV = { length: 10, data: 12, port: 16, target: 18 };

/** A reply without its question. */
export interface Template {
  rcode: Rcode;
  header: number[];
  records: Buffer;
}

export function cut({ rcode, bytes }: Reply, questionBytes: number): Template {
  const questionEnd = HEADER_BYTES + questionBytes;
  // Memory of its own, because a slice would keep all of one of Node's pools alive.
  const records = Buffer.alloc(bytes.length - questionEnd);
  bytes.copy(records, 0, questionEnd);
  return { rcode, header: [...bytes.subarray(0, HEADER_BYTES)], records };
}

export function fill({ rcode, header, records }: Template, query: Buffer, questionBytes: number): Reply {
  const questionEnd = HEADER_BYTES + questionBytes;
  const bytes = Buffer.allocUnsafe(questionEnd + records.length);
  // For so few bytes, a loop is faster than a call to copy them.
  for (let at = 0; at < questionEnd; at++) bytes[at] = (at >= 2 && at < HEADER_BYTES ? header[at] : query[at]) ?? 0;
  bytes.set(records, questionEnd);
  return { bytes, rcode };
}

/** For one SRV record and one of glue, whose name follows the target and repeats it. `target` is as on the wire. */
export function retarget({ rcode, header, records }: Template, port: number, target: string): Template {
  const beforeTarget = SRV.target - SRV.data;
  const rest = SRV.target + 2 * (records.readUInt16BE(SRV.length) - beforeTarget);
  const changed = Buffer.allocUnsafe(SRV.target + 2 * target.length + records.length - rest);
  records.copy(changed, 0, 0, SRV.target);
  changed.writeUInt16BE(beforeTarget + target.length, SRV.length);
  changed.writeUInt16BE(port, SRV.port);
  changed.write(target + target, SRV.target, 'latin1');
  records.copy(changed, SRV.target + 2 * target.length, rest);
  return { rcode, header, records: changed };
}
