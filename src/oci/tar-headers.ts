import type { Attributes, FileType } from './layer-entry.js';

const BLOCK = 512;
const TYPE_FLAGS: Record<FileType, string> = {
  file: '0',
  link: '1',
  symlink: '2',
  'character-device': '3',
  'block-device': '4',
  directory: '5',
  fifo: '6',
};

export const END_OF_TAR = Buffer.alloc(2 * BLOCK);

export function paddingAfter(size: number): Buffer {
  return END_OF_TAR.subarray(0, (BLOCK - (size % BLOCK)) % BLOCK);
}

/** What precedes a file's content. tar-stream's writer turns mode 0 into 0644, and cannot write large owners. */
export function tarHeader(path: string, attributes: Attributes): Buffer {
  const { target = '', capability } = attributes;
  const records = [
    path.length > 99 ? paxRecord('path', path) : '',
    target.length > 99 ? paxRecord('linkpath', target) : '',
    capability ? paxRecord('SCHILY.xattr.security.capability', capability) : '',
  ].join('');
  const main = block(path, TYPE_FLAGS[attributes.type], attributes);
  if (!records) return main;
  const pax = block('pax', 'x', { type: 'file', mode: 0, uid: 0, gid: 0, mtimeSeconds: 0, size: records.length });
  return Buffer.concat([pax, Buffer.from(records, 'latin1'), paddingAfter(records.length), main]);
}

function paxRecord(key: string, value: string): string {
  const rest = ` ${key}=${value}\n`;
  // The length counts its own digits.
  const digits = String(rest.length + String(rest.length).length).length;
  return `${rest.length + digits}${rest}`;
}

function block(path: string, flag: string, attributes: Attributes): Buffer {
  const bytes = Buffer.alloc(BLOCK);
  const number = (value: number, at: number, width: number): void => {
    if (value < 8 ** (width - 1)) {
      bytes.write(value.toString(8).padStart(width - 1, '0'), at);
      return;
    }
    bytes.writeBigUInt64BE(BigInt(value), at + width - 8);
    bytes[at] = 0x80;
  };
  bytes.write(path, 0, 99, 'latin1');
  number(attributes.mode, 100, 8);
  number(attributes.uid, 108, 8);
  number(attributes.gid, 116, 8);
  number(attributes.size, 124, 12);
  number(attributes.mtimeSeconds, 136, 12);
  bytes.write(`        ${flag}`, 148);
  bytes.write(attributes.target ?? '', 157, 99, 'latin1');
  bytes.write('ustar\u000000', 257);
  number(attributes.device?.major ?? 0, 329, 8);
  number(attributes.device?.minor ?? 0, 337, 8);
  const checksum = bytes.reduce((sum, byte) => sum + byte, 0);
  bytes.write(`${checksum.toString(8).padStart(6, '0')}\0`, 148);
  return bytes;
}
