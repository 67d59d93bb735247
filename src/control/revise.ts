import { isDeepStrictEqual } from 'node:util';
import type { z } from 'zod';
import type { Kind } from '../resources/kind.js';
import type { Stored } from '../resources/stored.js';
import { validate } from '../resources/validation.js';
import { randomId } from '../runtime/secrets.js';
import type { PutCommand } from './commands.js';

export type Incoming = Pick<PutCommand, 'name' | 'project' | 'spec' | 'labels'>;

type Common<K extends Kind> = Omit<Stored<K>, 'status'> & { status: { observedGeneration: number; createdAt: string } };

/** The part of a PUT that is the same for every kind: the spec, the labels, the generation and the ETag. */
export function revise<K extends Kind>(
  kind: K,
  { name, project, labels, spec }: Incoming,
  old: Common<K> | undefined,
): Common<K> {
  const parsed: z.output<K['spec']> = validate<K['spec']>(kind.spec, spec);
  const sameSpec = isDeepStrictEqual(parsed, old?.spec);
  const generation = (old?.generation ?? 0) + (sameSpec ? 0 : 1);
  const tag = old && sameSpec && isDeepStrictEqual(labels, old.labels) ? old.internal.tag : randomId();
  return {
    kind: kind.name,
    name,
    project,
    labels,
    spec: parsed,
    generation,
    status: {
      ...old?.status,
      observedGeneration: generation,
      createdAt: old?.status.createdAt ?? new Date().toISOString(),
    },
    internal: { ...old?.internal, uid: old?.internal.uid ?? randomId(), tag },
  };
}
