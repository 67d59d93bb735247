import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';
import { lineSchema, nameSchema, timeSchema } from './names.js';

/** An AZ, one of its racks, or a host. */
export interface Area {
  az?: string | undefined;
  rack?: string | undefined;
  host?: string | undefined;
}

export function isWithin(host: { name: string; az: string; rack?: string | undefined }, area: Area): boolean {
  if (area.host !== undefined) return area.host === host.name;
  return area.az === host.az && (area.rack === undefined || area.rack === host.rack);
}

export function describeArea({ az, rack, host }: Area): string {
  return host ? `host ${host}` : rack ? `rack ${rack} of AZ ${az}` : `AZ ${az}`;
}

export const holdKind = declareKind({
  name: 'Hold',
  plural: 'holds',
  noun: 'hold',
  summary: 'Keeps new microVMs out of an AZ, a rack or a host',
  inProject: false,
  access: { read: 'cluster-admin', write: 'cluster-admin', delete: 'cluster-admin' },
  spec: z
    .strictObject({
      az: nameSchema.optional(),
      rack: nameSchema.optional().describe('Only this rack of the AZ.'),
      host: nameSchema.optional().describe('In place of an AZ.'),
      reason: lineSchema(300).min(1).describe("For admins. Tenants see only the hold's name."),
      until: timeSchema.optional().describe('Default: until it is deleted.'),
    })
    .refine(({ az, rack }) => az || !rack, { path: ['az'], error: 'is required with a rack' })
    .refine(({ az, rack, host }) => !(az ?? rack) !== !host, 'needs either an az or a host'),
  status: z.object({ ...commonStatus, phase: z.enum(['Active', 'Ended']) }),
  columns: (spec, { phase }) => ({ PHASE: phase, ON: describeArea(spec), UNTIL: spec.until, REASON: spec.reason }),
});

export type Hold = RecordOf<typeof holdKind>;

export function phaseAt({ until }: Hold['spec'], now: number): Hold['status']['phase'] {
  return until !== undefined && Date.parse(until) <= now ? 'Ended' : 'Active';
}
