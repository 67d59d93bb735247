// What a backup holds, and what the routes for it take and give.

import { z } from 'zod';
import { idSchema } from './guest.js';
import { blobSchema } from './image-source.js';
import { kinds } from './kinds.js';
import { problemSchema } from './messages.js';
import type { Table, Tables } from './stored.js';

export const BACKUP_FORMAT = 1;

/** So that the rows of one entry fit in one transaction. */
export const ROWS_PER_ENTRY = 400;

/** In the order of a restore, in which hosts must come before microVMs. A lock's holder must find out that it has lost it. */
const inBackup: Record<Table, boolean> = {
  projects: true,
  users: true,
  registries: true,
  images: true,
  flavors: true,
  hosts: true,
  removedHosts: true,
  holds: true,
  'power-budgets': true,
  rules: true,
  secrets: true,
  volumes: true,
  microvms: true,
  functions: true,
  pools: true,
  tasks: true,
  peers: true,
  models: true,
  usage: true,
  'api-keys': true,
  remnants: true,
  replies: true,
  locks: false,
  epoch: false,
  restores: false,
};

export const allTables = Object.keys(inBackup).filter((name): name is Table => name in inBackup);
export const backupTables = allTables.filter((table) => inBackup[table]);

export type BackupRow = { [T in Table]: { table: T; id: string; row: Tables[T] } }[Table];

const part = z.looseObject({});
const anyRowSchema = z.object({ table: z.enum(backupTables), id: z.string().min(1), row: part });
const recordRowSchema = z.object({ name: z.string(), spec: part, status: part, internal: part });

/** Only the outline is checked: a parse would drop the fields that a newer release has added. */
export const backupRowSchema = z.custom<BackupRow>((value) => {
  const { data } = anyRowSchema.safeParse(value);
  return data !== undefined && (!(data.table in kinds) || recordRowSchema.safeParse(data.row).success);
}, 'is no row that this release knows');

export const backupHeaderSchema = z.object({
  format: z.int(),
  storeFormat: z.int(),
  id: idSchema,
  createdAt: z.iso.datetime(),
  version: z.string().describe('Of the Weft that made it.'),
  revision: z.int(),
  confirmed: z.boolean().describe('Whether a quorum confirmed that revision.'),
  keyIds: z.array(z.string()).describe('The keys that its secrets need.'),
  rows: z.int(),
  rowBytes: z.int(),
  blobs: z.int(),
  blobBytes: z.int(),
});
export type BackupHeader = z.output<typeof backupHeaderSchema>;

export const backupSummarySchema = z.object({
  missing: z.array(blobSchema.extend({ usedBy: z.array(z.string()) })),
});

export type BackupInfo = BackupHeader & z.output<typeof backupSummarySchema>;

export const restoreStateSchema = z.object({
  state: z.enum(['new', 'begun', 'done']).describe('How far this cluster is with this backup.'),
});
export type RestoreState = z.output<typeof restoreStateSchema>['state'];

/** One line of the answer to a restore. The last has `done` or `problem`. */
export const restoreProgressSchema = z.object({
  rows: z.int(),
  blobBytes: z.int(),
  done: z.boolean().optional(),
  problem: problemSchema.optional(),
});
export type RestoreProgress = z.output<typeof restoreProgressSchema>;
