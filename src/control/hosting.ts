// What a model, or an environment of several, asks of its pool.

import { isDeepStrictEqual } from 'node:util';
import { customNodeSources } from '../resources/comfyui.js';
import type { Serve } from '../resources/guest.js';
import type { ImageSource } from '../resources/image-source.js';
import { modelDefaults, type Profile } from '../resources/model.js';
import { parseDuration } from '../resources/quantity.js';
import { imageOf, type StoredModel } from '../resources/stored-model.js';
import type { PinnedWeights } from '../resources/weights.js';

export interface HostedProfile {
  profile: Profile;
  /** What its image was pinned to. */
  source: ImageSource | undefined;
  /** With the archives of custom nodes. */
  weights: PinnedWeights[];
}

export interface Hosting {
  profiles: HostedProfile[];
  azs: string[] | undefined;
  scale: { min: number; max: number; idleMs: number };
  concurrency: number;
  timeoutMs: number;
  drainMs: number;
  startMs: number;
}

/** How an engine is started, beside what its profile says of the guest. */
export interface EngineLaunch extends Pick<Serve, 'port' | 'healthPath' | 'keyVariable'> {
  /** In place of the profile's. */
  entrypoint?: string[] | undefined;
  command: string[];
  /** The profile's own variables come after these. */
  env?: Record<string, string> | undefined;
  /** Files in /run/weft/config. */
  config?: Record<string, string> | undefined;
}

export function hostingOf({ spec, internal }: StoredModel): Hosting {
  const {
    min = modelDefaults.min,
    max = Math.max(1, min),
    concurrency = modelDefaults.concurrency,
    idle = modelDefaults.idle,
  } = spec.scale ?? {};
  const {
    timeout = modelDefaults.timeout,
    drainTime = modelDefaults.drainTime,
    startTime = modelDefaults.startTime,
  } = spec;
  const profiles = (spec.profiles ?? []).map((profile) => ({
    profile,
    source: imageOf(internal, profile.image),
    weights: [...(profile.weights ?? spec.weights ?? []), ...customNodeSources(spec.comfyui)].flatMap(
      (source) => internal.weights?.find((each) => isDeepStrictEqual(each.source, source)) ?? [],
    ),
  }));
  return {
    profiles,
    azs: spec.azs,
    scale: { min, max, idleMs: parseDuration(idle) },
    concurrency,
    timeoutMs: parseDuration(timeout),
    drainMs: parseDuration(drainTime),
    startMs: parseDuration(startTime),
  };
}
