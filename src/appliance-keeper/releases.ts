import { createReadStream, existsSync } from 'node:fs';
import { mkdir, readdir, rename, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { type ApplianceImage, bootParts, imageFiles } from '../resources/appliance-image.js';
import {
  type ApplianceSpec,
  applianceSpecSchema,
  type Bundle,
  bundleFiles,
  type Release,
  releaseId,
  releaseSchema,
  whyNotSameCluster,
} from '../resources/bundle.js';
import { WeftError } from '../resources/errors.js';
import { parseSize } from '../resources/quantity.js';
import { readApplianceImage } from '../runtime/appliance-image.js';
import { bundleId, readBundle, writeBundle } from '../runtime/bundle.js';
import { lockFolder } from '../runtime/file-lock.js';
import { readState, syncPath, writeHashed, writeState } from '../runtime/files.js';
import { randomId } from '../runtime/secrets.js';
import type { Running } from '../runtime/teardown.js';
import { Turns } from '../runtime/turns.js';
import { Notifier } from '../runtime/waiting.js';
import { appliancePaths } from './layout.js';

const OFFERED_TRIAL_MS = 600_000;

const trialSchema = releaseSchema.extend({
  timeoutMs: z.int(),
  /** Whether it must become ready, or only answer. */
  needsQuorum: z.boolean(),
});
export type Trial = z.output<typeof trialSchema>;

const stateSchema = z.object({
  current: releaseSchema,
  trial: trialSchema.optional(),
  failure: z.string().optional(),
  /** What the daemon's flags last gave. Unchanged flags must not undo a rollout. */
  offered: releaseSchema,
});
type State = z.output<typeof stateSchema>;
type Paths = ReturnType<typeof appliancePaths>;

async function storeFile(paths: Paths, sha256: string, data: AsyncIterable<Uint8Array>): Promise<void> {
  await mkdir(paths.files, { recursive: true, mode: 0o700 });
  const temporary = join(paths.files, `${randomId()}.tmp`);
  try {
    if ((await writeHashed(temporary, data)) !== sha256)
      throw new WeftError('invalid', 'a file of the image has the wrong checksum');
    await syncPath(temporary);
    await rename(temporary, join(paths.files, sha256));
    await syncPath(paths.files);
  } finally {
    await rm(temporary, { force: true });
  }
}

async function storeImage(paths: Paths, dir: string, image: ApplianceImage): Promise<void> {
  for (const part of bootParts)
    if (!existsSync(join(paths.files, image.sha256[part])))
      await storeFile(paths, image.sha256[part], createReadStream(join(dir, imageFiles[part])));
}

async function readSpec(dir: string): Promise<ApplianceSpec> {
  const spec = await readState(join(dir, bundleFiles.appliance), applianceSpecSchema);
  if (!spec) throw new WeftError('invalid', `the bundle lacks ${bundleFiles.appliance}`);
  return spec;
}

/** Refuses the bundle in `dir` if the data that `current` made could not go on with it. */
async function requireSuccessor(paths: Paths, current: Release, dir: string): Promise<void> {
  if (!existsSync(paths.dataDisk)) return;
  const [before, after] = [await readSpec(join(paths.bundles, current.bundle)), await readSpec(dir)];
  const isSameDc = before.dc === after.dc && before.address === after.address;
  const obstacle = isSameDc
    ? whyNotSameCluster(before.layout, after.layout)
    : `this host's appliance is DC ${before.dc} at ${before.address}`;
  if (obstacle)
    throw new WeftError(
      'conflict',
      `the bundle is not for this appliance: ${obstacle}. Use the right one, or give up the appliance's data with "weft appliance reset"`,
    );
  if (parseSize(after.disk) < parseSize(before.disk))
    throw new WeftError('conflict', `appliance.disk cannot shrink: it is ${before.disk}`);
}

/** Throws what a daemon that is started with this bundle would. It changes nothing. */
export async function checkOffer(nodeDir: string, bundleDir: string): Promise<void> {
  const paths = appliancePaths(nodeDir);
  const saved = await readState(paths.state, stateSchema);
  if (saved && bundleId(await readBundle(bundleDir)) !== saved.offered.bundle)
    await requireSuccessor(paths, saved.current, bundleDir);
}

/** The image and bundle that this host's appliance runs, and those that it is trying. They are copies, on disk. */
export class Releases implements Running {
  readonly changed = new Notifier();
  readonly #turns = new Turns();

  private constructor(
    readonly paths: Paths,
    private state: State,
    readonly stop: () => Promise<void>,
  ) {}

  /** `offer` names folders. What is new in them since the last start is tried. */
  static async open(nodeDir: string, offer: { bundle: string; image: string | undefined }): Promise<Releases> {
    const paths = appliancePaths(nodeDir);
    const [spec, bundle] = [await readSpec(offer.bundle), await readBundle(offer.bundle)];
    const given = offer.image === undefined ? undefined : await readApplianceImage(offer.image);
    const lock = await lockFolder(paths.home, 'weft node');
    try {
      await checkOffer(nodeDir, offer.bundle);
      const saved = await readState(paths.state, stateSchema);
      const image = given ?? saved?.offered.image;
      if (!image)
        throw new WeftError(
          'invalid',
          `this bundle runs the appliance of DC ${spec.dc}: add --appliance with the folder from "weft appliance build"`,
        );
      const offered = { image, bundle: bundleId(bundle) };
      const releases = new Releases(paths, saved ?? { current: offered, offered }, lock.stop);
      const newImage = !isDeepStrictEqual(image.sha256, saved?.offered.image.sha256);
      const newBundle = offered.bundle !== saved?.offered.bundle;
      if (newImage && offer.image) await storeImage(paths, offer.image, image);
      if (newBundle) await writeBundle(releases.bundleFolder(offered.bundle), bundle);
      const { current, wanted } = releases;
      const next = { image: newImage ? image : wanted.image, bundle: newBundle ? offered.bundle : wanted.bundle };
      const trial =
        releaseId(next) === releaseId(current)
          ? undefined
          : { ...next, timeoutMs: OFFERED_TRIAL_MS, needsQuorum: false };
      // With no data there is nothing to go back to.
      if (!existsSync(paths.dataDisk)) await releases.#save({ current: next, offered });
      else if (newImage || newBundle) await releases.#save({ current, trial, offered });
      return releases;
    } catch (error) {
      await lock.stop();
      throw error;
    }
  }

  get current(): Release {
    return this.state.current;
  }

  get trial(): Trial | undefined {
    return this.state.trial;
  }

  get wanted(): Release {
    return this.trial ?? this.current;
  }

  get failure(): string | undefined {
    return this.state.failure;
  }

  bundleFolder(id: string): string {
    return join(this.paths.bundles, id);
  }

  specOf({ bundle }: Release): Promise<ApplianceSpec> {
    return readSpec(this.bundleFolder(bundle));
  }

  storeFile(sha256: string, data: AsyncIterable<Uint8Array>): Promise<void> {
    return storeFile(this.paths, sha256, data);
  }

  /** What is left out stays as it is. Asking again for the trial that is under way changes nothing. */
  beginTrial(
    change: { image: ApplianceImage | undefined; bundle: Bundle | undefined } & Omit<Trial, keyof Release>,
  ): Promise<void> {
    return this.#turns.take(async () => {
      const { current, offered } = this.state;
      const { image = current.image, bundle, ...terms } = change;
      const trial = { ...terms, image, bundle: bundle ? bundleId(bundle) : current.bundle };
      if (releaseId(trial) === releaseId(this.wanted)) return;
      if (this.trial) throw new WeftError('conflict', 'another change is under way');
      const missing = bootParts.find((part) => !existsSync(join(this.paths.files, image.sha256[part])));
      if (missing) throw new WeftError('conflict', `${imageFiles[missing]} has not arrived: run the command again`);
      if (bundle) await writeBundle(this.bundleFolder(trial.bundle), bundle);
      await requireSuccessor(this.paths, current, this.bundleFolder(trial.bundle));
      await this.#save({ current, trial, offered });
    });
  }

  /** Keeps what was tried, or with a `failure` goes back. */
  endTrial(failure?: string): Promise<void> {
    return this.#turns.take(async () => {
      const { current, trial, offered } = this.state;
      if (!trial) return;
      await this.#save(failure ? { current, offered, failure } : { current: releaseSchema.parse(trial), offered });
      await this.#sweep([current, this.current]);
    });
  }

  async #save(state: State): Promise<void> {
    await writeState(this.paths.state, state);
    this.state = state;
    this.changed.notify();
  }

  /** What a trial has just replaced is kept until the next, so that going back to it sends nothing. */
  async #sweep(kept: readonly Release[]): Promise<void> {
    const names = new Set(kept.flatMap(({ image, bundle }) => [bundle, ...Object.values(image.sha256)]));
    for (const folder of [this.paths.files, this.paths.bundles])
      for (const name of await readdir(folder))
        if (!names.has(name)) await rm(join(folder, name), { recursive: true, force: true });
  }
}
