import { randomUUID } from 'node:crypto';
import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Identity, Need } from '../control/grants.js';
import { DNS_LABEL } from '../resources/names.js';
import { parseDuration } from '../resources/quantity.js';
import { validate } from '../resources/validation.js';
import type { BodyDeadlines } from './body-deadlines.js';
import { nobody } from './callers.js';
import type { Call, Services } from './operation.js';
import { checkedHeader, parseQuery, readJsonBody } from './request-input.js';
import type { Route } from './router.js';
import { chunksOf } from './uploads.js';

const MOST_KEPT_SECONDS = 86_400;

/** Its functions are bound, because routes take it apart. */
export class ApiCall implements Call {
  /** For Weft-Request-Id. */
  id: string = randomUUID();
  identity: Identity = nobody;
  token = '';
  /** For the answer's Weft-Revision. */
  revision: number | undefined;
  /** For the answer's Weft-Stale. */
  staleSeconds: number | undefined;
  readonly need: Need;
  readonly project: string | undefined;
  readonly name: string;
  named: Set<string> | undefined;

  constructor(
    readonly services: Services,
    private readonly deadlines: BodyDeadlines,
    { operation: { access, nameIsProject, forInvokers }, project, name }: Route,
    readonly incoming: IncomingMessage,
    readonly outgoing: ServerResponse,
  ) {
    this.project = project;
    this.name = name;
    this.need = {
      access: access === 'public' || access === 'join-token' || access === 'host-key' ? 'signed-in' : access,
      project: nameIsProject ? name : project,
      forInvokers,
    };
  }

  /** Those whose admins may see it in the audit log. */
  get projects(): string[] | undefined {
    const { project } = this.need;
    if (project !== undefined && DNS_LABEL.test(project)) return [project];
    return this.named && [...this.named].filter((name) => this.services.view.get('projects', name));
  }

  readonly query: Call['query'] = (schema) => parseQuery(this.incoming, schema);

  readonly body: Call['body'] = async (schema, limit) => {
    const { limits } = this.services.config;
    return validate(schema, await readJsonBody(this.incoming, limit ? { ...limits, body: limit } : limits));
  };

  readonly upload: Call['upload'] = () => {
    this.deadlines.lift(this.incoming);
    return chunksOf(this.incoming, parseDuration(this.services.config.limits.requestTime));
  };

  readonly write: Call['write'] = async (command, { part, pins } = {}) => {
    const key = checkedHeader(this.incoming, 'Idempotency-Key');
    const seconds = Number(checkedHeader(this.incoming, 'Weft-Idempotency-Seconds') ?? MOST_KEPT_SECONDS);
    const keptMs = Math.min(seconds, MOST_KEPT_SECONDS) * 1000;
    const answer = await this.services.write({
      identity: this.identity,
      need: this.need,
      command,
      requestId: this.id,
      pins,
      idempotency: key === undefined ? undefined : { key: part ? `${key}\n${part}` : key, keptMs },
    });
    this.revision = answer.revision;
    return answer;
  };
}
