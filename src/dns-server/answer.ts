import { Packet } from 'dns2';
import { lookup, soaOf, type Zone, type ZoneRecord } from './zone.js';

export interface Question {
  /** In lower case, one string for each label. */
  labels: string[];
  type: number;
  class: number;
}

export const RCODES = ['NOERROR', 'FORMERR', 'SERVFAIL', 'NXDOMAIN', 'NOTIMP', 'REFUSED', 'BADVERS'] as const;

export type Rcode = (typeof RCODES)[number];

export interface Answer {
  rcode: Rcode;
  answers: ZoneRecord[];
  authorities: ZoneRecord[];
  glue: ZoneRecord[];
}

const IXFR = 251;

export function refusal(rcode: Rcode): Answer {
  return { rcode, answers: [], authorities: [], glue: [] };
}

export function insideZone(zone: Zone, labels: readonly string[]): string[] | undefined {
  const suffix = zone.name.split('.');
  const start = labels.length - suffix.length;
  return suffix.every((label, index) => labels[start + index] === label) ? labels.slice(0, start) : undefined;
}

function glueFor(zone: Zone, record: ZoneRecord): ZoneRecord[] {
  const target = record.type === 'SRV' ? record.target : record.type === 'NS' ? record.ns : undefined;
  const found = target === undefined ? [] : lookup(zone, insideZone(zone, target.split('.')) ?? []);
  return Array.isArray(found) ? found : [];
}

export function answer(zone: Zone, question: Question): Answer {
  const labels = insideZone(zone, question.labels);
  const isTransfer = question.type === Packet.TYPE.AXFR || question.type === IXFR;
  const isInternet = question.class === Packet.CLASS.IN || question.class === Packet.CLASS.ANY;
  if (!labels || isTransfer || !isInternet) return refusal('REFUSED');
  const records = lookup(zone, labels);
  if (records === 'cannot-know') return refusal('SERVFAIL');
  if (records === 'no-such-name') return { rcode: 'NXDOMAIN', answers: [], authorities: [soaOf(zone)], glue: [] };
  // ANY gets one set of records, as RFC 8482 allows, so that it is no use for amplification.
  const answers = records.filter(({ type }) =>
    question.type === Packet.TYPE.ANY ? type === records[0]?.type : Packet.TYPE[type] === question.type,
  );
  return {
    rcode: 'NOERROR',
    answers,
    authorities: answers.length > 0 ? [] : [soaOf(zone)],
    glue: answers.flatMap((record) => glueFor(zone, record)),
  };
}
