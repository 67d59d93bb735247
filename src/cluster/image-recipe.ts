import { z } from 'zod';
import { readConfig } from '../runtime/config-file.js';
import { packageFile } from '../runtime/files.js';

const recipeSchema = z.strictObject({
  root: z.strictObject({ packages: z.array(z.string()), programs: z.array(z.string()) }),
  host: z.strictObject({ files: z.record(z.string(), z.string()) }),
});

export type Recipe = z.output<typeof recipeSchema>;

/** Every file's time, so that the same inputs give the same bytes. tar complains of 0. */
export const BUILD_TIME = Date.UTC(2020, 0, 1) / 1000;

export function readRecipe(): Promise<Recipe> {
  return readConfig(packageFile('appliance/recipe.yaml'), recipeSchema);
}
