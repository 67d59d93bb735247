import { z } from 'zod';
import { labelsSchema, nameSchema } from './names.js';

export const roles = ['viewer', 'member', 'admin'] as const;
export type Role = (typeof roles)[number];

/** Who may do something: anyone with a valid token, a role in the project concerned, or a cluster admin. */
export type Access = 'signed-in' | Role | 'cluster-admin';

/** The one declaration of a kind. Its validation, routes, OpenAPI entries, client types and commands come from it. */
export interface Kind<
  Name extends string = string,
  Plural extends string = string,
  Spec extends z.ZodType = z.ZodType,
  Status extends z.ZodType = z.ZodType,
> {
  name: Name;
  /** The URL segment and the table in the store. */
  plural: Plural;
  /** The CLI's word for it. */
  noun: string;
  summary: string;
  inProject: boolean;
  access: { read: Access; write: Access; delete: Access };
  spec: Spec;
  status: Status;
  /** Columns of `weft NOUN ls`, by heading. */
  columns(spec: z.output<Spec>, status: z.output<Status>): Record<string, string | number | undefined>;
}

export function declareKind<
  Name extends string,
  Plural extends string,
  Spec extends z.ZodType,
  Status extends z.ZodType,
>(kind: Kind<Name, Plural, Spec, Status>): Kind<Name, Plural, Spec, Status> {
  return kind;
}

/** A record as the API shows it. */
export interface RecordOf<K extends Kind> {
  kind: K['name'];
  name: string;
  project?: string;
  labels: Record<string, string>;
  spec: z.output<K['spec']>;
  status: z.output<K['status']>;
  /** A decimal number that grows with every change in the cluster. */
  revision: string;
  /** Counts changes to `spec`. */
  generation: number;
}

interface Internal {
  /** Tells this record from an earlier one of the same name. */
  uid: string;
  /** The ETag. It changes with the spec and the labels. */
  tag: string;
}

/** A record as it is in the store. */
export type Stored<K extends Kind, Extra = unknown> = Omit<RecordOf<K>, 'revision'> & { internal: Internal & Extra };

export interface PutBody<K extends Kind> {
  spec: z.input<K['spec']>;
  labels?: Record<string, string>;
}

export const commonStatus = {
  observedGeneration: z.int().describe('The generation that this status describes.'),
  createdAt: z.iso.datetime(),
};

export const revisionSchema = z.string().regex(/^\d{1,16}$/, 'must be a decimal revision');

export function recordSchema(kind: Kind): z.ZodType {
  return z
    .object({
      kind: z.literal(kind.name),
      name: nameSchema,
      ...(kind.inProject && { project: nameSchema }),
      labels: labelsSchema,
      spec: kind.spec,
      status: kind.status,
      revision: revisionSchema,
      generation: z.int(),
    })
    .meta({ id: kind.name, description: kind.summary });
}

/** A PUT body. It also takes a record as GET gave it, so that read, edit and write back works. */
export function putSchema<K extends Kind>(kind: K) {
  const ignored = 'Ignored, so that a record can be sent back as it was read.';
  return z.strictObject({
    spec: kind.spec,
    labels: labelsSchema.default({}),
    kind: z.literal(kind.name).optional(),
    name: z.string().optional().describe('If given, it must match the path.'),
    project: z.string().optional().describe('If given, it must match the path.'),
    status: z.unknown().optional().describe(ignored),
    revision: z.string().optional().describe(ignored),
    generation: z.int().optional().describe(ignored),
  });
}

export function collectionPath(kind: Kind, project?: string): string {
  return kind.inProject ? `/api/v1/projects/${project}/${kind.plural}` : `/api/v1/${kind.plural}`;
}
