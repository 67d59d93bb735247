// Part of what is in etcd: see stored.ts.

import type { ImageSource } from './image-source.js';
import type { Stored } from './kind.js';
import type { modelKind } from './model.js';
import type { PinnedWeights } from './weights.js';

export type StoredModel = Stored<
  typeof modelKind,
  {
    /** Of a model with profiles. The models of one ComfyUI environment have the same. */
    pool?: string | undefined;
    /** What each image was pinned to, by its name in the spec. A built-in image has none. */
    images?: Record<string, ImageSource> | undefined;
    weights?: PinnedWeights[] | undefined;
  }
>;

export function imageOf(
  { images = {} }: Pick<StoredModel['internal'], 'images'>,
  image: string,
): ImageSource | undefined {
  return Object.hasOwn(images, image) ? images[image] : undefined;
}

export const modelIndexes = {
  project: (row: StoredModel) => row.project,
  pool: (row: StoredModel) => row.internal.pool,
  remote: (row: StoredModel) => (row.spec.profiles ? undefined : 'yes'),
  peer: (row: StoredModel) => row.spec.peer?.name,
};
