// Recognises, without the codec, the queries that resolvers send. Whatever is in doubt is left to the codec.
import { Packet } from 'dns2';
import type { Question } from './answer.js';
import { HEADER_BYTES, MOST_QUERY_BYTES, mostReplyBytes, type Transport } from './wire.js';

const QR_AND_OPCODE = 0xf8;
const TYPE_AND_CLASS_BYTES = 4;
const MOST_NAME_BYTES = 255;
/** Where the fields of an EDNS record are, after its empty name. */
const EDNS = { type: 1, size: 3, rcodeAndVersion: 5, flags: 7, length: 9, options: 11 };
const DO_FLAG = 0x80;
/** The codec looks inside these options, and may find fault. */
const DECODED_OPTIONS: readonly number[] = Object.values(Packet.EDNS_OPTION_CODE);

/** A key is the header's flags, 0 or the EDNS flag, the most that the reply may take, and the question in lower case. */
const KEY = { edns: 2, limit: 3, question: 5 };

function hasPlainEdns(packet: Buffer, start: number): boolean {
  let at = start + EDNS.options;
  if (at > packet.length || packet[start] !== 0 || packet.readUInt16BE(start + EDNS.rcodeAndVersion) !== 0)
    return false;
  if (packet.readUInt16BE(start + EDNS.type) !== Packet.TYPE.EDNS) return false;
  if (at + packet.readUInt16BE(start + EDNS.length) !== packet.length) return false;
  while (at + 4 <= packet.length && !DECODED_OPTIONS.includes(packet.readUInt16BE(at)))
    at += 4 + packet.readUInt16BE(at + 2);
  return at === packet.length;
}

/** Gives queries the same key if their replies differ in nothing but the id and the case of the question. */
export class QueryKeys {
  readonly #key = Buffer.alloc(KEY.question + MOST_NAME_BYTES + TYPE_AND_CLASS_BYTES);

  /** Undefined unless the packet is one well-formed question, with at most a record of EDNS version 0. */
  keyOf(packet: Buffer, transport: Transport): string | undefined {
    if (packet.length < HEADER_BYTES || packet.length > MOST_QUERY_BYTES) return undefined;
    const additionals = packet.readUInt32BE(8);
    if ((packet[2] ?? 0) & QR_AND_OPCODE || packet.readUInt32BE(4) !== 0x1_0000 || additionals > 1) return undefined;

    let root = HEADER_BYTES;
    for (let length = packet[root]; length !== 0; length = packet[root]) {
      if (length === undefined || length > 63) return undefined;
      root += 1 + length;
    }
    const end = root + 1 + TYPE_AND_CLASS_BYTES;
    if (root - HEADER_BYTES >= MOST_NAME_BYTES) return undefined;
    if (additionals === 1 ? !hasPlainEdns(packet, end) : end !== packet.length) return undefined;

    const key = this.#key;
    key[0] = packet[2] ?? 0;
    key[1] = packet[3] ?? 0;
    key[KEY.edns] = additionals && 1 | ((packet[end + EDNS.flags] ?? 0) & DO_FLAG);
    key.writeUInt16BE(mostReplyBytes(transport, additionals && packet.readUInt16BE(end + EDNS.size)), KEY.limit);
    let length = KEY.question;
    for (let at = HEADER_BYTES; at < end; at++) {
      const byte = packet[at] ?? 0;
      // No label is long enough for its length to look like a letter.
      key[length++] = at < root && byte >= 0x41 && byte <= 0x5a ? byte | 0x20 : byte;
    }
    return key.toString('latin1', 0, length);
  }
}

function numberAt(key: string, at: number): number {
  return (key.charCodeAt(at) << 8) | key.charCodeAt(at + 1);
}

/** The part of a key that shows in a reply's header and EDNS record. */
export function flagsOf(key: string): string {
  return key.slice(0, KEY.limit);
}

export function limitOf(key: string): number {
  return numberAt(key, KEY.limit);
}

export function questionBytesOf(key: string): number {
  return key.length - KEY.question;
}

/** The question's name without its first `labels`, as on the wire. */
export function parentNameOf(key: string, labels: number): string {
  let at = KEY.question;
  for (let label = 0; label < labels; label++) at += 1 + key.charCodeAt(at);
  return key.slice(at, -TYPE_AND_CLASS_BYTES);
}

export function questionOf(key: string): Question {
  const labels: string[] = [];
  let at = KEY.question;
  for (let length = key.charCodeAt(at++); length > 0; length = key.charCodeAt(at++)) {
    labels.push(key.slice(at, at + length));
    at += length;
  }
  return { labels, type: numberAt(key, at), class: numberAt(key, at + 2) };
}
