// Encoding is the slow part of a reply. This keeps what the codec made, and puts in each query's id and question.
import { type Answer, answer, insideZone } from './answer.js';
import { flagsOf, limitOf, parentNameOf, QueryKeys, questionBytesOf, questionOf } from './plain-query.js';
import { cut, fill, retarget, type Template } from './reply-template.js';
import { HEADER_BYTES, type Reply, respond, type Transport } from './wire.js';
import { isAboutMicroVms, type Zone, type ZoneRecord } from './zone.js';

const MOST_TEMPLATES = 20_000;

/**
 * For a negative answer or a microVM's, all that cannot be put into a template later. It holds no name and no port,
 * so there are as many as there are hosts, however many microVMs they run.
 */
function contentOf({ rcode, answers, authorities, glue }: Answer): string {
  const dataOf = (record: ZoneRecord): string => ('address' in record ? record.address : record.type);
  let content: string = rcode;
  for (const section of [answers, authorities, glue]) for (const record of section) content += ` ${dataOf(record)}`;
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
    const [first] = result.answers;
    if (template && first?.type === 'SRV') template = retarget(template, first.port, parentNameOf(key, 2));
    return template && HEADER_BYTES + questionBytes + template.records.length <= limitOf(key) ? template : undefined;
  }
}
