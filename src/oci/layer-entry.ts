import { badImage } from './messages.js';
import { quoteName, type TarItem } from './tar-reader.js';

export const MAX_PATH_BYTES = 4095;
const MAX_ID = 2 ** 32 - 2;

export type FileType = 'file' | 'directory' | 'symlink' | 'link' | 'character-device' | 'block-device' | 'fifo';

/** What a layer says of one file, checked. Strings hold one character for each byte. */
export interface Attributes {
  type: FileType;
  mode: number;
  uid: number;
  gid: number;
  mtimeSeconds: number;
  size: number;
  /** Of a symlink or a hard link. */
  target?: string;
  device?: { major: number; minor: number };
  /** The value of security.capability. */
  capability?: string;
}

export function attributesOf({ header, pax, capability }: TarItem): Attributes {
  const refuse = (why: string): Error => badImage(`${quoteName(header.name)} ${why}`);
  const number = (value: unknown, most: number, what: string): number => {
    const parsed = Number(value);
    if (!Number.isInteger(parsed) || parsed < 0 || parsed > most) throw refuse(`has an impossible ${what}`);
    return parsed;
  };
  if (header.name.length > MAX_PATH_BYTES) throw refuse('has too long a path');
  // The parser gives no type for GNU's sparse files, nor for any that it does not know.
  if (!header.type || Object.keys(pax).some((key) => key.startsWith('GNU.sparse.'))) {
    throw refuse('is a sparse file, or of an unknown type. Make the layer without --sparse');
  }
  const type = header.type === 'contiguous-file' ? 'file' : header.type;
  const mtime = pax.mtime ? Number(pax.mtime) : header.mtime.getTime() / 1000;
  const attributes: Attributes = {
    type,
    mode: header.mode & 0o7777,
    uid: number(pax.uid ?? header.uid, MAX_ID, 'owner'),
    gid: number(pax.gid ?? header.gid, MAX_ID, 'group'),
    // squashfs keeps 32 unsigned bits.
    mtimeSeconds: Math.min(Math.max(Math.floor(mtime) || 0, 0), 2 ** 32 - 1),
    size: type === 'file' ? number(header.size, Number.MAX_SAFE_INTEGER, 'size') : 0,
  };
  if (type === 'symlink' || type === 'link') {
    if (!header.linkname || header.linkname.length > MAX_PATH_BYTES) throw refuse('has an empty or too long a target');
    attributes.target = header.linkname;
  }
  if (type === 'character-device' || type === 'block-device') {
    attributes.device = {
      major: number(header.devmajor, 0xfff, 'device number'),
      minor: number(header.devminor, 0xfffff, 'device number'),
    };
  }
  if (type === 'file' && capability && [12, 20, 24].includes(capability.length)) attributes.capability = capability;
  return attributes;
}
