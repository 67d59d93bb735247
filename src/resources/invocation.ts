import { z } from 'zod';
import { nameSchema } from './names.js';

/** One call to a pool, without its body. Whoever makes one has authorized it, and taken the caller's credentials out. */
export const invocationSchema = z.object({
  /** Unique in its project. Every attempt has the same. */
  id: z.uuid(),
  project: nameSchema,
  pool: z.uuid(),
  /** Set if only this version may run it. */
  version: z.uuid().optional(),
  method: z.string(),
  /** With the query. Left out, it is the replica's `Serving.path`. */
  path: z.string().optional(),
  /** Names, in lower case, and values in turn. None is hop-by-hop, and none is content-length. */
  headers: z.array(z.string()),
});

export type Invocation = z.output<typeof invocationSchema>;

/** The host adds it to each call, since only the host knows which version runs it. */
export const VERSION_HEADER = 'nvcf-function-version-id';

export const demandSchema = z.object({ pool: z.uuid(), dc: nameSchema, calls: z.int().min(0) });

/** How many calls want a replica of a pool, preferably in `dc`. */
export type Demand = z.output<typeof demandSchema>;
