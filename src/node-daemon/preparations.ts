import type { ImageCache, RootImage } from '../oci/image-cache.js';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { type Instance, type Supplies, weightsKeyOf } from '../resources/guest.js';
import type { ImageSource, RegistryAccess } from '../resources/image-source.js';
import { podSpecSchema } from '../resources/pod.js';
import { validate } from '../resources/validation.js';
import { pause } from '../runtime/waiting.js';
import type { BootFiles } from '../vmm/boot-files.js';
import type { Materials } from '../vmm/guest-setup.js';
import type { WeightCache } from '../weights/weight-cache.js';
import type { Supplier } from './supplier.js';

/** Each change of a status is a write to the cluster's store. */
const PROGRESS_EVERY_MS = 1000;
const LONGEST_RETRY_MS = 30_000;
const TURN_NOTICE_MS = 2000;
/** A replica holds its GPUs while it fetches. This outlasts the five minutes over which Hugging Face limits rates. */
const STALL_MS = 10 * 60_000;

export interface Sources {
  builtIn: BootFiles['images'];
  cache: Pick<ImageCache, 'acquire' | 'has'>;
  weights: Pick<WeightCache, 'acquire' | 'has' | 'missingBytes'>;
  supplier: Pick<Supplier, 'supplies' | 'archive'>;
}

interface Preparation {
  cancel: AbortController;
  result?: Materials | Error;
  /** What it is doing, for the status. */
  reason?: string;
  readyAt?: number;
  /** The least that its weights have lacked at a failure, and since when. */
  stall?: { missingBytes: number; since: number };
}

/**
 * Gathers the images, weights and secrets of the instances that are about to boot. What may pass is tried again for ever,
 * but weights only while they get further.
 */
export class Preparations {
  readonly #all = new Map<string, Preparation>();

  constructor(
    private readonly sources: Sources,
    private readonly onChange: () => void,
    private readonly stallMs = STALL_MS,
  ) {}

  /** Starts on `instances`, and gives up on every other. */
  keep(instances: readonly Instance[]): void {
    const wanted = new Set(instances.map(({ id }) => id));
    for (const id of this.#all.keys()) if (!wanted.has(id)) this.forget(id);
    for (const instance of instances.filter(({ id }) => !this.#all.has(id))) {
      const preparation = { cancel: new AbortController() };
      this.#all.set(instance.id, preparation);
      void this.#prepare(instance, preparation);
    }
  }

  forget(instance: string): void {
    this.#all.get(instance)?.cancel.abort();
    this.#all.delete(instance);
  }

  /** Undefined while it goes on. */
  resultOf(instance: string): Materials | Error | undefined {
    return this.#all.get(instance)?.result;
  }

  reasonOf(instance: string): string | undefined {
    const { reason, readyAt = Number.POSITIVE_INFINITY } = this.#all.get(instance) ?? {};
    return performance.now() - readyAt > TURN_NOTICE_MS ? 'it waits for its turn to boot' : reason;
  }

  async #prepare(instance: Instance, preparation: Preparation): Promise<void> {
    const { signal } = preparation.cancel;
    let toldAt = Number.NEGATIVE_INFINITY;
    let due: NodeJS.Timeout | undefined;
    const tell = (reason: string): void => {
      clearTimeout(due);
      toldAt = performance.now();
      preparation.reason = reason.slice(0, 2000);
      this.onChange();
    };
    const onProgress = (text: string): void => {
      clearTimeout(due);
      const waitMs = toldAt + PROGRESS_EVERY_MS - performance.now();
      if (waitMs > 0) due = setTimeout(tell, waitMs, text);
      else tell(text);
    };
    for (let retryMs = 100; !preparation.result && !signal.aborted; retryMs = Math.min(2 * retryMs, LONGEST_RETRY_MS)) {
      try {
        preparation.result = await this.#gather(instance, preparation, onProgress);
      } catch (error) {
        // A lack of room is final too, or the image would be fetched over and over.
        if (error instanceof WeftError && ['invalid', 'environment'].includes(error.code)) preparation.result = error;
        // The first tries mostly fail because an agent is a moment behind.
        else if (retryMs > 200) tell(`${messageOf(error)}; trying again`);
        if (!preparation.result) await pause(retryMs, signal);
      }
    }
    clearTimeout(due);
    preparation.reason = undefined;
    preparation.readyAt = performance.now();
    this.onChange();
  }

  /** `error`, or a final one in its place. */
  #unlessStalled(preparation: Preparation, set: string, error: unknown): unknown {
    if (codeOf(error) !== 'registry_unreachable') return error;
    const missingBytes = this.sources.weights.missingBytes(set);
    if (!preparation.stall || missingBytes < preparation.stall.missingBytes)
      preparation.stall = { missingBytes, since: performance.now() };
    if (performance.now() - preparation.stall.since < this.stallMs) return error;
    return new WeftError(
      'environment',
      `${messageOf(error)}; no progress for ${Math.round(this.stallMs / 60_000)} minutes`,
    );
  }

  async #gather(
    { id, launch }: Instance,
    preparation: Preparation,
    onProgress: (text: string) => void,
  ): Promise<Materials> {
    const { signal } = preparation.cancel;
    const { builtIn, cache, weights, supplier } = this.sources;
    const { source, driver } = launch;
    const set = weightsKeyOf(launch);
    const lacksWeights = set !== undefined && !weights.has(set);
    const needsKey = launch.serve?.keyVariable !== undefined;
    // With no secrets and its images at hand, a guest boots while the control plane is away.
    const mustAsk =
      lacksWeights ||
      needsKey ||
      launch.pod !== undefined ||
      launch.secrets.length > 0 ||
      [source, driver].some((each) => each?.registry && !cache.has(each));
    const supplies: Supplies = mustAsk
      ? await supplier.supplies(id, signal, lacksWeights)
      : { secrets: [], image: {}, driver: {} };
    const { secrets, engineKey } = supplies;
    const files = (supplies.weights ?? []).flatMap(({ files, ...access }) =>
      files.map((file) => ({ ...file, ...access })),
    );
    if ((needsKey && !engineKey) || (lacksWeights && files.length === 0))
      throw new WeftError('unavailable', 'the appliance that answered has a release that cannot run models');
    const acquire = async (source: ImageSource, access: RegistryAccess, title = ''): Promise<RootImage> => {
      const image = await cache.acquire({
        project: launch.project,
        source,
        access,
        openBlob: (reading) => supplier.archive(id, source.blob?.id ?? '', reading),
        onProgress: (text) => onProgress(title + text),
        signal,
      });
      // From here on it is kept because its instance is assigned to this host.
      image.release();
      return image;
    };
    const builtInImage = (name: string): Pick<RootImage, 'disk' | 'config'> => {
      const image = builtIn.get(name);
      if (!image) throw new WeftError('invalid', `this host has no built-in image ${name}`);
      return image;
    };
    const root = source ? await acquire(source, supplies.image) : builtInImage(launch.image);
    const driverDisk = driver && (await acquire(driver, supplies.driver, 'driver image: ')).disk;
    const pod: Materials['pod'] = launch.pod && {
      spec: validate(podSpecSchema, JSON.parse(supplies.pod?.spec ?? '{}')),
      images: [],
    };
    for (const [index, { name, source }] of (launch.pod?.images ?? []).entries())
      pod?.images.push(
        source ? await acquire(source, supplies.pod?.images[index] ?? {}, `${name}: `) : builtInImage(name),
      );
    const weightsDisk =
      set &&
      (await weights.acquire({ key: set, files, onProgress, signal }).catch((error) => {
        throw this.#unlessStalled(preparation, set, error);
      }));
    return { rootDisk: root.disk, imageConfig: root.config, driverDisk, weightsDisk, secrets, engineKey, pod };
  }
}
