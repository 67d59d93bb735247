// Bytes in, bytes out. dns2 is the codec; this file adds the checks that it leaves to its callers.
import { Packet } from 'dns2';
import { type Answer, answer, type Question, type Rcode, refusal } from './answer.js';
import { TTL_SECONDS, type Zone, type ZoneRecord } from './zone.js';

export type Transport = 'udp' | 'tcp';

export interface Reply {
  bytes: Buffer;
  rcode: Rcode;
}

export const HEADER_BYTES = Packet.HEADER_SIZE;
const PLAIN_UDP_BYTES = 512;
/** The most that crosses any IPv6 path without fragments. */
const EDNS_UDP_BYTES = 1232;
/** No query is near this size, and the codec is slow on a packet full of records. */
export const MOST_QUERY_BYTES = 4096;
const POINTER_TO_QUESTION = Buffer.from([0xc0, HEADER_BYTES]);

interface Query {
  header: Packet['header'];
  /** The question exactly as it was sent, for resolvers that mix the case of its letters. */
  echo?: Buffer;
  edns?: Packet['additionals'][number] | undefined;
}

/** The reply to one packet. A response, or something too short to be a query, gets none. */
export function respond(zone: Zone, packet: Buffer, transport: Transport): Reply | undefined {
  if (packet.length < HEADER_BYTES) return undefined;
  const header = Packet.Header.parse(packet);
  if (header.qr === 1) return undefined;
  const query: Query = { header };
  const result = decide(zone, packet, query);
  return { bytes: encode(query, result, mostReplyBytes(transport, query.edns?.class ?? 0)), rcode: result.rcode };
}

/** `offeredBytes` is what the query's EDNS record says, or 0. */
export function mostReplyBytes(transport: Transport, offeredBytes: number): number {
  return transport === 'tcp' ? 0xffff : Math.min(Math.max(offeredBytes, PLAIN_UDP_BYTES), EDNS_UDP_BYTES);
}

/** Fills in `query` as far as the packet can be read. */
function decide(zone: Zone, packet: Buffer, query: Query): Answer {
  const { opcode, qdcount, ancount, nscount, arcount } = query.header;
  const unreadable = refusal(opcode === 0 ? 'FORMERR' : 'NOTIMP');
  if (qdcount > 1 || ancount + nscount + arcount > 4 || packet.length > MOST_QUERY_BYTES) return unreadable;
  const parsed = Packet.parse(packet);
  const options = parsed.additionals.filter(({ type }) => type === Packet.TYPE.EDNS);
  const question = qdcount === 1 ? readQuestion(packet) : undefined;
  query.echo = question?.echo;
  query.edns = options[0];
  if (!question || parsed.errors.length > 0 || options.length > 1 || options[0]?.name || opcode !== 0)
    return unreadable;
  return options[0]?.version ? refusal('BADVERS') : answer(zone, question);
}

/** The codec joins labels with dots, and so cannot tell "a.b" the label from two labels. */
function readQuestion(packet: Buffer): (Question & { echo: Buffer }) | undefined {
  const labels: string[] = [];
  let at = HEADER_BYTES;
  for (let length = packet[at]; length !== 0; length = packet[at]) {
    if (length === undefined || length > 63) return undefined;
    labels.push(packet.toString('latin1', at + 1, at + 1 + length).toLowerCase());
    at += 1 + length;
  }
  if (at + 5 > packet.length || at - HEADER_BYTES >= 255) return undefined;
  return {
    labels,
    type: packet.readUInt16BE(at + 1),
    class: packet.readUInt16BE(at + 3),
    echo: packet.subarray(HEADER_BYTES, at + 5),
  };
}

/** Each record is encoded alone. So no SRV target is compressed, which RFC 2782 forbids, and the time stays linear. */
function encodeRecord(record: ZoneRecord): Buffer {
  // The codec misreads an IPv6 address that ends in dotted form. A URL spells it in hex.
  const address = record.type === 'AAAA' && { address: new URL(`http://[${record.address}]`).hostname.slice(1, -1) };
  const fields = { ...record, ...address, type: Packet.TYPE[record.type], class: Packet.CLASS.IN, ttl: TTL_SECONDS };
  return Packet.Resource.encode(new Packet.Resource(fields));
}

function encode({ header, echo, edns }: Query, result: Answer, limit: number): Buffer {
  const rcode = Packet.RCODE[result.rcode];
  const ednsFields = { udpPayloadSize: EDNS_UDP_BYTES, doFlag: edns?.doFlag ?? false, extendedRcode: rcode >> 4 };
  const option = edns ? [Packet.Resource.encode(Packet.Resource.EDNS([], ednsFields))] : [];
  const build = (answers: Buffer[], authorities: Buffer[], glue: Buffer[], tc: 0 | 1): Buffer => {
    const head = new Packet.Header({ ...header, qr: 1, tc, ra: 0, z: 0, rcode: rcode & 0xf });
    head.aa = result.rcode === 'NOERROR' || result.rcode === 'NXDOMAIN' ? 1 : 0;
    Object.assign(head, {
      ad: 0,
      qdcount: echo ? 1 : 0,
      ancount: answers.length,
      nscount: authorities.length,
      arcount: glue.length + option.length,
    });
    return Buffer.concat([head.toBuffer(), ...(echo ? [echo] : []), ...answers, ...authorities, ...glue, ...option]);
  };
  const answers = result.answers.map((record) =>
    Buffer.concat([POINTER_TO_QUESTION, encodeRecord(record).subarray(record.name.length + 2)]),
  );
  const authorities = result.authorities.map(encodeRecord);
  const whole = build(answers, authorities, result.glue.map(encodeRecord), 0);
  if (whole.length <= limit) return whole;
  const withoutGlue = build(answers, authorities, [], 0);
  return withoutGlue.length <= limit ? withoutGlue : build([], [], [], 1);
}
