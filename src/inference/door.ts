// OpenAI's routes. Like those of functions, they pass by the API's router.

import type { IncomingMessage } from 'node:http';
import { unescape as percentDecode } from 'node:querystring';
import { finished } from 'node:stream/promises';
import type { View } from '../raft-view/view.js';
import { REQUEST_ID_HEADER } from '../resources/call-headers.js';
import { codeOf, invalidField, quote, WeftError } from '../resources/errors.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import { valueIn } from '../rpc/header-lists.js';
import { type CallLog, callLog, type Log } from '../runtime/log.js';
import { type Bodies, SMALL_BODY_BYTES } from '../serving/bodies.js';
import { type Caller, type Entrance, identityOf } from '../serving/entrance.js';
import { Exchange } from '../serving/exchange.js';
import type { FrontDoorOptions, FrontDoors } from '../serving/front-doors.js';
import { stated } from '../serving/refusals.js';
import { askedIn, tagsOf, viaOf } from './call-input.js';
import { Catalogue, noSuchModel } from './catalogue.js';
import { Fallbacks, takesRoute } from './fallbacks.js';
import type { HostedOptions } from './hosted.js';
import {
  type Metering,
  ModelCall,
  type ModelRoute,
  modelRoutes,
  type RemoteModels,
  type Served,
} from './model-call.js';
import { refusalOf } from './openai-errors.js';

const ROUTES = new Map(modelRoutes.map((route) => [`/v1/${route}`, route]));

interface ModelDoorOptions extends HostedOptions, Pick<FrontDoorOptions, 'deadlines' | 'counts'> {
  view: View;
  entrance: Entrance;
  bodies: Bodies;
  remotes: RemoteModels;
  metering: Metering;
  log: Log;
  signal: AbortSignal;
}

function entryOf(model: StoredModel): object {
  const { project, spec, status } = model;
  const created = Math.floor(Date.parse(status.createdAt) / 1000);
  return { id: recordId(model), object: 'model', created, owned_by: project, aliases: spec.aliases ?? [] };
}

/** The route, if it is one that takes a POST, or else the id under /v1/models. */
function targetOf({ url = '' }: IncomingMessage): { route: ModelRoute } | { listed: string } {
  const exact = ROUTES.get(url);
  if (exact) return { route: exact };
  const path = url.slice('/v1/'.length).split('?', 1)[0]?.replace(/\/$/, '') ?? '';
  const route = ROUTES.get(`/v1/${path}`);
  if (route) return { route };
  if (/^models(\/|$)/.test(path)) return { listed: percentDecode(path.slice('models/'.length)) };
  throw new WeftError(
    'not_found',
    `there is no route ${quote(`/v1/${path}`)}; the routes are: ${['models', ...modelRoutes].join(', ')}`,
  );
}

class ModelDoor {
  readonly #catalogue: Catalogue;
  readonly #fallbacks: Fallbacks;
  readonly #logCall: CallLog;

  constructor(private readonly options: ModelDoorOptions) {
    this.#catalogue = new Catalogue(options.view, options.signal);
    this.#fallbacks = new Fallbacks(options, this.#catalogue);
    this.#logCall = callLog(options.log);
  }

  async serve(exchange: Exchange, upgrade: boolean): Promise<void> {
    const { entrance, bodies, remotes } = this.options;
    const { incoming, outgoing, life } = exchange;
    const cameAt = performance.now();
    const { id, named } = identityOf(incoming.headers);
    exchange.headers.push(REQUEST_ID_HEADER, id, 'x-request-id', id);
    const target = targetOf(incoming);
    exchange.requireMethod('route' in target ? 'POST' : 'GET');
    if (upgrade) throw new WeftError('bad_request', 'this route takes no upgrade');
    const caller = await entrance.identify(incoming.headers);
    const via = viaOf(incoming.headers, remotes.clusterId);
    if ('listed' in target)
      return exchange.send(200, JSON.stringify(await this.#list(caller, target.listed, via, life.signal)));
    const tags = tagsOf(incoming.headers);
    const { route } = target;
    const owner = async (): Promise<string> => entrance.lookUp(() => this.#catalogue.someProjectOf(caller));
    await bodies.with(owner, exchange.body, life, async (body, moveTo) => {
      const asked = askedIn(body, route, bodies.limits.nesting);
      const resolve = (): StoredModel => this.#catalogue.resolve(caller, asked.name);
      const isLarge = body.length > SMALL_BODY_BYTES;
      if (isLarge) await moveTo((await entrance.lookUp(resolve)).project ?? '');
      const model = await entrance.lookUp(resolve);
      if (!takesRoute(model, route))
        throw invalidField('model', `${recordId(model)} only makes images, at /v1/images/generations`);
      entrance.watch(life, () => caller.authorizeModel(model.project ?? '', model.name));
      const head = { id, named, route, model, caller: caller.name, asked, tags, via, cameAt, signal: life };
      await this.#answer(exchange, new ModelCall(head, body));
      // undici keeps what it has sent until the answer ends, so the room is kept too.
      if (isLarge) await finished(outgoing, { signal: life.signal }).catch(() => {});
    });
  }

  refuse(exchange: Exchange, thrown: unknown): void {
    const { incoming, outgoing, life } = exchange;
    if (incoming.socket.destroyed) return;
    if (outgoing.headersSent) return void outgoing.destroy();
    const error: unknown = life.reason ?? thrown;
    if (!(error instanceof WeftError))
      this.options.log.error(
        { err: error, requestId: valueIn(exchange.headers, REQUEST_ID_HEADER) },
        'a call to a model failed',
      );
    const { status, headers, body } = refusalOf(stated(error));
    exchange.send(status, body, headers, false);
    // Closing with input unread would reset the connection, and lose the answer.
    incoming.resume();
  }

  async #list(caller: Caller, name: string, via: readonly string[], signal: AbortSignal): Promise<object> {
    const { entrance, remotes } = this.options;
    // Two peers that waited for each other would both be slow.
    if (via.length === 0) await remotes.settled(signal);
    const show = (model: StoredModel): object =>
      via.length > 0 ? { ...entryOf(model), weft_via: remotes.pathOf(model) } : entryOf(model);
    const isOffered = (model: StoredModel): boolean =>
      model.spec.profiles !== undefined || !remotes.troubleOf(model, via);
    if (name === '') return { object: 'list', data: this.#catalogue.usableBy(caller).filter(isOffered).map(show) };
    const model = await entrance.lookUp(() => this.#catalogue.resolve(caller, name));
    if (!isOffered(model)) throw noSuchModel(name);
    return show(model);
  }

  #note({ head: { id, model, cameAt } }: ModelCall, failed: boolean, outcome: unknown): void {
    this.options.counts.noteCall(model.internal.uid, performance.now() - cameAt, failed);
    this.#logCall(failed, { requestId: id, project: model.project, model: model.name, outcome }, 'called a model');
  }

  async #answer(exchange: Exchange, call: ModelCall): Promise<void> {
    const meter = this.options.metering.open(call.head);
    let served: Served;
    try {
      served = await this.#fallbacks.serve(call, meter);
    } catch (error) {
      meter.giveUp();
      this.#note(call, !call.signal.aborted, codeOf(error));
      throw error;
    }
    const { answer, by } = served;
    this.#note(call, answer.status >= 500, answer.status);
    const extra = ['weft-model', recordId(by)];
    if ('bytes' in answer) {
      meter.count(answer);
      exchange.relayWhole(answer, extra);
    } else exchange.relay({ status: answer.status, headers: answer.headers, body: meter.watch({ answer, by }) }, extra);
  }
}

export function openModelDoor(options: ModelDoorOptions): FrontDoors['takeCall'] {
  const door = new ModelDoor(options);
  return (incoming, outgoing, upgrade) => {
    if (!incoming.url?.startsWith('/v1/')) return false;
    const exchange = new Exchange(incoming, outgoing, options.entrance, options.deadlines);
    door.serve(exchange, upgrade).catch((error) => door.refuse(exchange, error));
    return true;
  };
}
