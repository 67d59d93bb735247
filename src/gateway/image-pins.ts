import type { Pins, Target } from '../control/commands.js';
import { allowanceOf, pinKey } from '../control/images.js';
import { credentialsOf, valuesOf } from '../control/secrets.js';
import { resolveDigest } from '../oci/registry.js';
import type { State } from '../raft-view/state.js';
import { WeftError } from '../resources/errors.js';
import { SYSTEM_PROJECT } from '../resources/image.js';
import { parseReference, type RegistryReference } from '../resources/image-reference.js';
import type { RegistryAccess } from '../resources/image-source.js';
import type { Manifest } from '../resources/manifest.js';
import { recordId } from '../resources/stored.js';
import type { Outbound } from '../runtime/outbound.js';
import type { Keyring } from '../runtime/secrets.js';
import { Notifier } from '../runtime/waiting.js';

/** For all the images of one request. The client waits a little longer. */
const LOOKUP_MS = 20_000;
/** Each is a process, and one project's slow registry must not hold up the others. */
const MOST_AT_ONCE = { all: 8, project: 3 };

const tables = { MicroVM: 'microvms', Function: 'functions', Task: 'tasks' } as const;

type Pin = Pins[string];

interface Wanted extends Target {
  kind: string;
  image: string;
  /** The project that looks it up. */
  owner: string;
  pullSecret?: string | undefined;
}

/** The images that `record` names, but for those that are pinned already. */
function wantedBy(state: State, record: Manifest): Wanted[] {
  const { kind, project, name } = record;
  if (record.kind === 'MicroVM' || record.kind === 'Function' || record.kind === 'Task') {
    const { image, pullSecret } = record.spec;
    return image === state.get(tables[record.kind], recordId(record))?.row.spec.image
      ? []
      : [{ kind, project, name, image, pullSecret, owner: project ?? '' }];
  }
  if (record.kind === 'Model') {
    const pinned = state.get('models', recordId(record))?.row.spec.profiles ?? [];
    return (record.spec.profiles ?? [])
      .filter(({ image }) => !pinned.some((each) => each.image === image))
      .map(({ image, pullSecret }) => ({ kind, project, name, image, pullSecret, owner: project ?? '' }));
  }
  if (record.kind === 'Host') {
    const pinned = new Map(Object.entries(state.get('hosts', name)?.row.spec.engineBuilds ?? {}));
    return Object.entries(record.spec.engineBuilds ?? {}).flatMap(([engine, image]) =>
      image === pinned.get(engine) ? [] : { kind, name, image, owner: SYSTEM_PROJECT },
    );
  }
  const image = record.kind === 'Flavor' ? record.spec.driverImage : undefined;
  return image && image !== state.get('flavors', name)?.row.spec.driverImage
    ? [{ kind, name, image, owner: SYSTEM_PROJECT }]
    : [];
}

/** Asks registries what references stand for. That is also the proof that a project may have the image. */
export class ImagePins {
  readonly #freed = new Notifier();
  readonly #busy: string[] = [];

  constructor(
    private readonly view: State,
    private readonly keyring: Keyring,
    private readonly tools: { skopeo: string },
    private readonly outbound: Outbound,
    private readonly catchUp: () => Promise<unknown>,
  ) {}

  /** The caller must be allowed to write `records`. A failure is a pin too: a repeated request gets its first answer. */
  async pin(records: readonly Manifest[]): Promise<Pins | undefined> {
    const wanted = records
      .flatMap((record) => wantedBy(this.view, record))
      .flatMap((each) => {
        const reference = parseReference(each.image);
        return reference ? [{ ...each, reference }] : [];
      });
    if (wanted.length === 0) return undefined;
    // The secret or the registry may have been written a moment ago, through another DC.
    await this.catchUp();
    const signal = AbortSignal.timeout(LOOKUP_MS);
    const lookups = new Map<string, Promise<Pin>>();
    const pins = wanted.map(async (each) => {
      const key = JSON.stringify([each.owner, each.image, each.pullSecret]);
      const lookup =
        lookups.get(key) ??
        this.#lookUp(each.owner, each.reference, this.#accessFor(each, each.reference, records), signal);
      lookups.set(key, lookup);
      return [pinKey(each, each.image), await lookup];
    });
    return Object.fromEntries(await Promise.all(pins));
  }

  /** Records of the same request come before those that are stored. */
  #accessFor({ owner, pullSecret }: Wanted, { host }: RegistryReference, records: readonly Manifest[]): RegistryAccess {
    const registry = records.filter((each) => each.kind === 'Registry').find(({ spec }) => spec.host === host);
    const secret = records
      .filter((each) => each.kind === 'Secret')
      .find(({ project, name }) => project === owner && name === pullSecret);
    return {
      allowed: allowanceOf((registry ?? this.view.find('registries', 'host', host)[0]?.row)?.spec),
      credentials: pullSecret
        ? credentialsOf(secret?.spec.data ?? valuesOf(this.view, this.keyring, owner, pullSecret))
        : undefined,
    };
  }

  async #lookUp(
    owner: string,
    reference: RegistryReference,
    access: RegistryAccess,
    signal: AbortSignal,
  ): Promise<Pin> {
    const { host, repository } = reference;
    const late = {
      problem: new WeftError('registry_unreachable', `${host} did not answer within ${LOOKUP_MS / 1000} s`).toProblem(),
    };
    const takeTurn = (): boolean =>
      this.#busy.length < MOST_AT_ONCE.all &&
      this.#busy.filter((each) => each === owner).length < MOST_AT_ONCE.project &&
      this.#busy.push(owner) > 0;
    if (!(await this.#freed.until(takeTurn, LOOKUP_MS, signal))) return late;
    try {
      return {
        source: {
          digest: await resolveDigest(reference, access, this.tools, signal, this.outbound),
          registry: { host, repository },
        },
      };
    } catch (error) {
      if (signal.aborted) return late;
      if (error instanceof WeftError) return { problem: error.toProblem() };
      throw error;
    } finally {
      this.#busy.splice(this.#busy.indexOf(owner), 1);
      this.#freed.notify();
    }
  }
}
