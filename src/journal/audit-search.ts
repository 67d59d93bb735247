// Reads one gateway's audit files from the end.

import { type FileHandle, open } from 'node:fs/promises';
import { z } from 'zod';
import { codeOf } from '../resources/errors.js';
import { type AuditLine, auditLineSchema, MOST_LISTED } from '../resources/journal.js';
import { auditFiles } from './audit-log.js';

/** Other calls get their turn between two. */
const CHUNK_BYTES = 256 * 1024;
const NEWLINE = 0x0a;

export const auditQuestionSchema = z.object({
  limit: z.int().min(1).max(MOST_LISTED),
  /** In milliseconds since 1970. Both ends are included. */
  since: z.number().optional(),
  until: z.number().optional(),
  project: z.string().optional(),
  user: z.string().optional(),
  requestId: z.string().optional(),
  reads: z.boolean(),
});
export type AuditQuestion = z.output<typeof auditQuestionSchema>;

/** Runs of whole lines, the last first. */
async function* backwards(file: FileHandle): AsyncGenerator<string> {
  let rest = Buffer.alloc(0);
  for (let end = (await file.stat()).size; end > 0; end -= CHUNK_BYTES) {
    const position = Math.max(0, end - CHUNK_BYTES);
    const { buffer } = await file.read({ buffer: Buffer.alloc(end - position), position });
    const bytes = Buffer.concat([buffer, rest]);
    const firstWhole = position === 0 ? 0 : bytes.indexOf(NEWLINE) + 1;
    // No line is that long, unless the file is damaged.
    rest = bytes.subarray(0, firstWhole);
    yield bytes.toString('utf8', firstWhole);
  }
}

function parse(text: string): AuditLine | undefined {
  try {
    return auditLineSchema.parse(JSON.parse(text));
  } catch {
    // A loss of power may have cut it off.
    return undefined;
  }
}

function matches(line: AuditLine, { project, user, requestId }: AuditQuestion): boolean {
  if (project !== undefined && !line.projects?.includes(project)) return false;
  if (user !== undefined && ![line.user, line.knownAs, line.subject].includes(user)) return false;
  return requestId === undefined || line.requestId === requestId;
}

/** A line's time, without parsing it. NaN if it has none. */
function timeOf(text: string): number {
  return Date.parse(/"time":"([^"]*)"/.exec(text)?.[1] ?? '');
}

async function* matching(file: FileHandle, question: AuditQuestion): AsyncGenerator<AuditLine | 'too old'> {
  const { project, user, requestId, reads, since = 0, until = Number.POSITIVE_INFINITY } = question;
  const needles = [project, user, requestId].flatMap((each) => (each === undefined ? [] : JSON.stringify(each)));
  const mayMatch = (text: string): boolean => needles.every((needle) => text.includes(needle));
  for await (const run of backwards(file)) {
    const beganAt = timeOf(run);
    for (const text of beganAt > until || !mayMatch(run) ? [] : run.split('\n').reverse()) {
      if (!mayMatch(text) || (!reads && text.includes('"read":true'))) continue;
      const at = timeOf(text);
      const line = at >= since && at <= until ? parse(text) : undefined;
      if (line && matches(line, question)) yield line;
    }
    if (beganAt < since) yield 'too old';
  }
}

/** The latest lines that match, oldest first. */
export async function searchAudit(path: string, question: AuditQuestion): Promise<AuditLine[]> {
  const found: AuditLine[] = [];
  const files: FileHandle[] = [];
  try {
    // All are opened first, and each only once, since they may be rotated meanwhile.
    const seen = new Set<number>();
    for (const name of auditFiles(path)) {
      const file = await open(name).catch((error) => (codeOf(error) === 'ENOENT' ? undefined : Promise.reject(error)));
      if (file) files.push(file);
    }
    for (const file of files) {
      const { ino } = await file.stat();
      if (seen.has(ino)) continue;
      seen.add(ino);
      for await (const line of matching(file, question))
        if (line === 'too old' || found.push(line) === question.limit) return found.reverse();
    }
    return found.reverse();
  } finally {
    await Promise.all(files.map((file) => file.close()));
  }
}
