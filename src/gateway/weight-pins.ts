import type { Pins } from '../control/commands.js';
import { allowanceOf } from '../control/images.js';
import { keptCommitOf, pinnedIn, registryHostsOf, weightPinKey, weightSourcesOf } from '../control/weights.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import type { Manifest } from '../resources/manifest.js';
import { jsonBytes } from '../resources/names.js';
import { MiB } from '../resources/quantity.js';
import { recordId } from '../resources/stored.js';
import type { WeightSource } from '../resources/weights.js';
import type { Outbound } from '../runtime/outbound.js';
import type { Keyring } from '../runtime/secrets.js';
import { FileServer, type ServerAccess } from '../weights/file-server.js';
import { lookUp, urlOf } from '../weights/look-up.js';
import { LOOKUP_MS, LookupTurns, noAnswerFrom } from './lookup-turns.js';
import { registryFor, secretFor } from './pin-sources.js';

const MOST_AT_ONCE = { all: 24, project: 6 };
/** What one request finds goes to the leader whole, and into rows twice or more. */
const MOST_BYTES = 1.5 * MiB;

interface Wanted {
  project: string | undefined;
  source: WeightSource;
  commit: string | undefined;
}

/** The sources that are not pinned yet, by their keys in `Pins`. */
function wantedBy(state: State, records: readonly Manifest[]): Map<string, Wanted> {
  const wanted = new Map<string, Wanted>();
  for (const model of records.filter((record) => record.kind === 'Model')) {
    const { project } = model;
    const old = state.get('models', recordId(model))?.row.internal.weights ?? [];
    for (const { source } of weightSourcesOf(model.spec)) {
      if (source.volume || pinnedIn(old, source)) continue;
      const commit = keptCommitOf(old, source);
      wanted.set(weightPinKey(project, source, commit), { project, source, commit });
    }
  }
  return wanted;
}

/** Asks servers which files the sources of models stand for. */
export class WeightPins {
  readonly #turns = new LookupTurns(MOST_AT_ONCE);

  constructor(
    private readonly view: State,
    private readonly keyring: Keyring,
    private readonly outbound: Outbound,
    private readonly catchUp: () => Promise<unknown>,
  ) {}

  /** The caller must be allowed to write `records`. A failure is a pin too: a repeated request gets its first answer. */
  async pin(records: readonly Manifest[]): Promise<Pins | undefined> {
    if (wantedBy(this.view, records).size === 0) return undefined;
    // The secret or the registry may have been written a moment ago, through another DC.
    await this.catchUp();
    const signal = AbortSignal.timeout(LOOKUP_MS);
    const queue = wantedBy(this.view, records).entries();
    const pins: Pins = {};
    let bytes = 0;
    const work = async (): Promise<void> => {
      for (const [key, wanted] of queue) {
        pins[key] = await this.#lookUp(wanted, records, signal);
        bytes += jsonBytes(pins[key]);
        if (bytes > MOST_BYTES)
          throw new WeftError(
            'too_large',
            'these models have too many files of weights for one request: apply fewer at once',
          );
      }
    };
    await Promise.all(Array.from({ length: MOST_AT_ONCE.project }, work));
    return pins;
  }

  #accessFor({ project, source }: Wanted, records: readonly Manifest[]): ServerAccess {
    const [registry] = registryHostsOf(urlOf(source)).flatMap((host) => registryFor(records, this.view, host) ?? []);
    const allowed = allowanceOf(registry);
    if (!source.token) return { allowed };
    const { name, key } = source.token;
    const values = secretFor(records, this.view, this.keyring, { project, name }) ?? {};
    if (!Object.hasOwn(values, key)) throw new WeftError('invalid', `secret ${name} has no key ${key}`);
    return { allowed, token: values[key] };
  }

  async #lookUp(wanted: Wanted, records: readonly Manifest[], signal: AbortSignal): Promise<Pins[string]> {
    const { project, source, commit } = wanted;
    const url = new URL(urlOf(source));
    return this.#turns.take(project, signal, noAnswerFrom(url.host), async () => {
      const server = new FileServer(url, this.#accessFor(wanted, records), this.outbound);
      return lookUp(source, server, signal, commit).finally(() => server.stop());
    });
  }
}
