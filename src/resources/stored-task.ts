// Part of what is in etcd: see stored.ts.

import type { Blob, ImageSource } from './image-source.js';
import type { Stored } from './kind.js';
import type { Release } from './stored-release.js';
import { isFinished, type taskKind } from './task.js';

/** Times are milliseconds since 1970. */
export type StoredTask = Stored<
  typeof taskKind,
  {
    /** What `spec.image` was pinned to. A built-in image has none. */
    source?: ImageSource | undefined;
    release?: Release | undefined;
    /** Its place in the queue, which a retry keeps. */
    order: number;
    /** From when its next attempt may start, and its queue time counts. */
    dueAt: number;
    /** The limit that its attempt has passed. It ends so, unless the host says that the command had exited. */
    overdue?: { phase: 'RunTimeExceeded' | 'QueueTimeExceeded'; reason: string } | undefined;
    resultsBytes: number;
    /** The backup that the cluster had been restored from when it was made. If that differs now, it is from a backup. */
    madeAfter?: string | undefined;
    /** It has a microVM that has yet to be removed. */
    holding?: true | undefined;
    /** When the microVM is no longer needed for its results and its log. */
    releaseAt?: number | undefined;
    /** Each is absent if it is empty. */
    results?: Blob | undefined;
    log?: Blob | undefined;
  }
>;

export const taskIndexes = {
  project: (task: StoredTask) => task.project,
  unfinished: (task: StoredTask) => (isFinished(task) ? undefined : task.project),
  live: (task: StoredTask) => (!isFinished(task) || task.internal.holding ? 'yes' : undefined),
  uncollected: (task: StoredTask) => (task.status.results?.phase === 'Pending' ? 'yes' : undefined),
};
