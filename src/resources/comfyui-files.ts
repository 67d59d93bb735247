// The names under which ComfyUI finds a replica's files. images/comfyui/launch.py sets up the same.

import type { StoredModel } from './stored-model.js';
import type { PinnedWeights } from './weights.js';

const MAIN_FOLDERS = ['checkpoints', 'diffusion_models'];
const ALIASES = new Map([
  ['unet', 'diffusion_models'],
  ['clip', 'text_encoders'],
  ['t2i_adapter', 'controlnet'],
]);
const LOADABLE = /\.(safetensors|sft|ckpt|pt2?|pth|bin|pkl|gguf)$/i;

/** Each kind of model that the file at `path` under /weights is offered as, with its name there. */
export function listingsOf(path: string): { folder: string; name: string }[] {
  const [top = '', ...rest] = path.split('/');
  const inFolder = rest.length > 0 ? [{ folder: ALIASES.get(top) ?? top, name: rest.join('/') }] : [];
  return [...inFolder, ...MAIN_FOLDERS.map((folder) => ({ folder, name: path }))];
}

/** Of the fetched files that are in a folder for checkpoints, or were given no folder. */
export function fetchedCheckpoints(weights: readonly PinnedWeights[]): string[] {
  const names = weights.flatMap(({ source, files }) =>
    files.flatMap(({ path }) => {
      const [listing] = listingsOf(path);
      if (!listing || !LOADABLE.test(path)) return [];
      if (MAIN_FOLDERS.includes(listing.folder)) return [listing.name];
      return source.to === undefined ? [path] : [];
    }),
  );
  return [...new Set(names)];
}

/** Of the entries that name one file in a volume. */
export function volumeFiles(weights: readonly PinnedWeights[]): string[] {
  return weights.flatMap(({ source: { volume, path = '' } }) =>
    volume && LOADABLE.test(path) ? [`${volume}/${path}`] : [],
  );
}

/** What goes into the workflow's loader. The default workflow takes the model's only checkpoint. */
export function checkpointOf({ spec: { comfyui }, internal: { weights = [] } }: StoredModel): string | undefined {
  if (comfyui?.checkpoint || comfyui?.workflow) return comfyui.checkpoint;
  const [only, ...more] = [...fetchedCheckpoints(weights), ...volumeFiles(weights)];
  return more.length === 0 ? only : undefined;
}
