// Encoding is the slow part of a reply. This keeps what the codec made, and puts in each query's id and question.
import { type Answer, answer, insideZone, type Rcode } from './answer.js';
import { flagsOf, limitOf, QueryKeys, questionBytesOf, questionOf } from './plain-query.js';
import { HEADER_BYTES, type Reply, respond, type Transport } from './wire.js';
import { isAboutMicroVms, type Zone, type ZoneRecord } from './zone.js';

const MOST_TEMPLATES = 20_000;

/** A reply without its question. */
interface Template {
  rcode: Rcode;
  header: number[];
  records: Uint8Array;
}

function cut({ rcode, bytes }: Reply, questionBytes: number): Template {
  // A copy, because a slice would keep all of one of Node's pools alive.
  const records = new Uint8Array(bytes.subarray(HEADER_BYTES + questionBytes));
  return { rcode, header: [...bytes.subarray(0, HEADER_BYTES)], records };
}

function fill({ rcode, header, records }: Template, query: Buffer, questionBytes: number): Reply {
  const questionEnd = HEADER_BYTES + questionBytes;
  const bytes = Buffer.allocUnsafe(questionEnd + records.length);
  // For so few bytes, a loop is faster than a call to copy them.
  for (let at = 0; at < questionEnd; at++) bytes[at] = (at >= 2 && at < HEADER_BYTES ? header[at] : query[at]) ?? 0;
  bytes.set(records, questionEnd);
  return { bytes, rcode };
}

function dataOf(record: ZoneRecord): string {
  switch (record.type) {
    case 'SRV':
      return `SRV ${record.priority} ${record.weight} ${record.port} ${record.target}`;
    case 'NS':
      return `NS ${record.ns}`;
    case 'SOA':
      return 'SOA';
    default:
      return record.address;
  }
}

/** The names of the answers are left out: they are sent as pointers to the question. */
function contentOf({ rcode, answers, authorities, glue }: Answer): string {
  let content: string = rcode;
  for (const record of answers) content += `,${dataOf(record)}`;
  for (const record of authorities) content += `;${dataOf(record)}`;
  for (const record of glue) content += `+${record.name} ${dataOf(record)}`;
  return content;
}

function keep(templates: Map<string, Template>, key: string, template: Template): Template {
  if (templates.size >= MOST_TEMPLATES) templates.clear();
  templates.set(key, template);
  return template;
}

/** Gives the same bytes as `respond`. The zone's `microVms` may change under it, and nothing else may. */
export class ReplyCache {
  readonly #keys = new QueryKeys();
  /** Only for the appliances' own records, so that random names cannot push them out. */
  readonly #byQuery = new Map<string, Template>();
  /** Found by what the zone says now, so never out of date. All the names that do not exist share one. */
  readonly #byContent = new Map<string, Template>();

  constructor(private readonly zone: Zone) {}

  respond(packet: Buffer, transport: Transport): Reply | undefined {
    const key = this.#keys.keyOf(packet, transport);
    const template = key && (this.#byQuery.get(key) ?? this.#lookUp(key, packet, transport));
    return template ? fill(template, packet, questionBytesOf(key)) : respond(this.zone, packet, transport);
  }

  #lookUp(key: string, packet: Buffer, transport: Transport): Template | undefined {
    const { zone } = this;
    const question = questionOf(key);
    const questionBytes = questionBytesOf(key);
    const result = answer(zone, question);
    if (result.answers.length > 0 && !isAboutMicroVms(insideZone(zone, question.labels) ?? [])) {
      const reply = respond(zone, packet, transport);
      return reply && keep(this.#byQuery, key, cut(reply, questionBytes));
    }
    const content = flagsOf(key) + contentOf(result);
    let template = this.#byContent.get(content);
    if (!template) {
      // As for TCP, so that nothing is dropped that would fit beside a shorter question.
      const whole = respond(zone, packet, 'tcp');
      template = whole && keep(this.#byContent, content, cut(whole, questionBytes));
    }
    return template && HEADER_BYTES + questionBytes + template.records.length <= limitOf(key) ? template : undefined;
  }
}
