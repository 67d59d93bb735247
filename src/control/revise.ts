import { isDeepStrictEqual } from 'node:util';
import type { z } from 'zod';
import type { Draft } from '../raft-view/draft.js';
import type { State } from '../raft-view/state.js';
import type { Kind, Stored } from '../resources/kind.js';
import { validate } from '../resources/validation.js';
import { randomId } from '../runtime/secrets.js';
import type { Policy, PutCommand } from './commands.js';

export type Incoming = Pick<PutCommand, 'name' | 'project' | 'spec' | 'labels'>;

type Common<K extends Kind> = Omit<Stored<K>, 'status'> & { status: { observedGeneration: number; createdAt: string } };

interface Labelled {
  labels: Record<string, string>;
  internal: { tag: string };
}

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

/** `old`, after a PUT that changed at most its labels. */
export function relabelled<Row extends Labelled>(old: Row, { labels, internal: { tag } }: Labelled): Row {
  return { ...old, labels, internal: { ...old.internal, tag } };
}

/** What is special about writing one kind. */
export interface KindRules<Row> {
  /** The row that a PUT stores. Throws to refuse. */
  admit(draft: Draft, incoming: Incoming, old: Row | undefined, policy: Policy): Row;
  /** Stands in for `admit` when a PUT makes a record that holds something to be shown in that answer alone. */
  create?(incoming: Incoming, policy: Policy): { row: Row; shown: Row };
  /** Stores the row, where there is more to that than a put. */
  write?(draft: Draft, row: Row, policy: Policy): void;
  /** What uses the row, and so forbids deleting it. */
  usedBy(state: State, row: Row): string[];
  /** What stays listed after a DELETE until the work is done. Undefined if the row can go at once. */
  beginDelete?(draft: Draft, row: Row, force: boolean | undefined): Row | undefined;
  /** Whether it can be deleted by force while in use. */
  canForce?: true;
}
