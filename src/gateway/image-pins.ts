import type { Pins, Target } from '../control/commands.js';
import { allowanceOf, pinKey } from '../control/images.js';
import { credentialsOf } from '../control/secrets.js';
import { pullChart } from '../oci/chart-pull.js';
import { resolveDigest } from '../oci/registry.js';
import type { State } from '../raft-view/state.js';
import type { Problem } from '../resources/errors.js';
import { SYSTEM_PROJECT } from '../resources/image.js';
import { parseReference, type RegistryReference } from '../resources/image-reference.js';
import type { ImageSource, RegistryAccess } from '../resources/image-source.js';
import type { Manifest } from '../resources/manifest.js';
import { recordId } from '../resources/stored.js';
import type { Outbound } from '../runtime/outbound.js';
import type { Keyring } from '../runtime/secrets.js';
import { LOOKUP_MS, LookupTurns, noAnswerFrom } from './lookup-turns.js';
import { registryFor, secretFor } from './pin-sources.js';

const tables = { MicroVM: 'microvms', Function: 'functions', Task: 'tasks' } as const;

type Pin = { source: ImageSource } | { problem: Problem };

interface Wanted extends Target {
  kind: string;
  image: string;
  /** The project that looks it up. */
  owner: string;
  pullSecret?: string | undefined;
}

type Asker = Pick<Wanted, 'owner' | 'pullSecret'>;

/** The images that `record` names, but for those that are pinned already. */
function wantedBy(state: State, record: Manifest): Wanted[] {
  const { kind, project, name } = record;
  if (record.kind === 'MicroVM' || record.kind === 'Function' || record.kind === 'Task') {
    const { image, pullSecret } = record.spec;
    return image === undefined || image === state.get(tables[record.kind], recordId(record))?.row.spec.image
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
  /** Each is a process. */
  readonly #turns = new LookupTurns({ all: 8, project: 3 });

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
    const lookUp = this.lookups(records, AbortSignal.timeout(LOOKUP_MS));
    return Object.fromEntries(
      await Promise.all(wanted.map(async (each) => [pinKey(each, each.image), await lookUp(each, each.reference)])),
    );
  }

  /** For one request, which asks for each image once. */
  lookups(
    records: readonly Manifest[],
    signal: AbortSignal,
  ): (wanted: Asker & { image: string }, reference: RegistryReference) => Promise<Pin> {
    const made = new Map<string, Promise<Pin>>();
    return (wanted, reference) => {
      const { host, repository } = reference;
      const key = JSON.stringify([wanted.owner, wanted.image, wanted.pullSecret]);
      const resolve = async (): Promise<Pin> => {
        const digest = await resolveDigest(
          reference,
          this.#accessFor(wanted, reference, records),
          this.tools,
          signal,
          this.outbound,
        );
        return { source: { digest, registry: { host, repository } } };
      };
      const lookup = made.get(key) ?? this.#turns.take(wanted.owner, signal, noAnswerFrom(host), resolve);
      made.set(key, lookup);
      return lookup;
    };
  }

  pullChart(
    asker: Asker,
    reference: RegistryReference,
    records: readonly Manifest[],
    signal: AbortSignal,
  ): Promise<Buffer> {
    const access = this.#accessFor(asker, reference, records);
    return pullChart({ reference, access, outbound: this.outbound, skopeo: this.tools.skopeo, signal });
  }

  #accessFor({ owner, pullSecret }: Asker, { host }: RegistryReference, records: readonly Manifest[]): RegistryAccess {
    return {
      allowed: allowanceOf(registryFor(records, this.view, host)),
      credentials: pullSecret
        ? credentialsOf(secretFor(records, this.view, this.keyring, { project: owner, name: pullSecret }))
        : undefined,
    };
  }
}
