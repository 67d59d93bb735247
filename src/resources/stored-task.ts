// Part of what is in etcd: see stored.ts.

import type { Blob, ImageSource } from './image-source.js';
import type { Stored } from './kind.js';
import type { taskKind } from './task.js';

export type StoredTask = Stored<
  typeof taskKind,
  {
    /** What `spec.image` was pinned to. A built-in image has none. */
    source?: ImageSource | undefined;
    results?: Blob | undefined;
    log?: Blob | undefined;
  }
>;

export const taskIndexes = { project: (task: StoredTask) => task.project };
