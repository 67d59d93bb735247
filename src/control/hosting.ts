// What a model, or an environment of several, asks of its pool.

import type { Serve } from '../resources/guest.js';
import type { ImageSource } from '../resources/image-source.js';
import type { Profile } from '../resources/model.js';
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
