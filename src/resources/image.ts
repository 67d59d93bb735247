import { z } from 'zod';
import { messageOf } from './errors.js';
import { parseReference } from './image-reference.js';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { lineSchema } from './names.js';
import { roundSize } from './quantity.js';

export const builtInImages: readonly string[] = ['busybox'];

/** As a model's image: whichever build of its engine an admin has chosen for the host. */
export const HOST_BUILD = 'host-build';

/** The project whose images can be flavors' drivers and hosts' engine builds. */
export const SYSTEM_PROJECT = 'weft-system';

export const imageReferenceSchema = lineSchema(512)
  .min(1)
  .check(({ value, issues }) => {
    try {
      parseReference(value);
    } catch (error) {
      issues.push({ code: 'custom', input: value, message: messageOf(error) });
    }
  })
  .describe("With no tag, digest or slash, the project's own image or a built-in one. Otherwise a registry reference.");

export const imageKind = declareKind({
  name: 'Image',
  plural: 'images',
  noun: 'image',
  summary: 'An imported image, which every host can run',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec: z.strictObject({}),
  status: z.object({ ...commonStatus, digest: z.string().describe('Of the archive.'), bytes: z.int() }),
  columns: (_, { digest, bytes }) => ({ DIGEST: digest.slice(0, 19), SIZE: roundSize(bytes) }),
});

export type Image = RecordOf<typeof imageKind>;
