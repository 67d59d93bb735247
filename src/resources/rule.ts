import { z } from 'zod';
import { commonStatus, declareKind, type RecordOf } from './kind.js';

/** From the widest to the narrowest. */
export const levels = ['az', 'rack', 'host'] as const;
export type Level = (typeof levels)[number];

const relation = z.enum(['same', 'different']).optional();

const fields = z.strictObject({
  az: relation,
  rack: relation,
  host: relation,
  preferred: z.boolean().optional().describe('Keep the rule where possible, and place the microVMs anyway where not.'),
});

/** The narrowest `same` and the widest `different` imply all the rest. */
export function constraintOf(spec: z.output<typeof fields>): {
  same?: Level | undefined;
  different?: Level | undefined;
} {
  return {
    same: levels.findLast((level) => spec[level] === 'same'),
    different: levels.find((level) => spec[level] === 'different'),
  };
}

export function describeRule(spec: z.output<typeof fields>): string {
  return levels.flatMap((level) => (spec[level] ? [`${level}: ${spec[level]}`] : [])).join(', ');
}

export const ruleKind = declareKind({
  name: 'Rule',
  plural: 'rules',
  noun: 'rule',
  summary: 'Keeps the microVMs that name it together or apart',
  inProject: true,
  access: { read: 'viewer', write: 'member', delete: 'member' },
  spec: fields.check(({ value, issues }) => {
    const { same, different } = constraintOf(value);
    if (!same && !different) issues.push({ code: 'custom', input: value, message: 'needs az, rack or host' });
    if (!same || !different || levels.indexOf(same) < levels.indexOf(different)) return;
    const message = `contradicts "${different}: different": microVMs on the same ${same} are in the same ${different}`;
    issues.push({ code: 'custom', input: value, path: [same], message });
  }),
  status: z.object(commonStatus),
  columns: ({ az, rack, host, preferred }) => ({
    AZ: az,
    RACK: rack,
    HOST: host,
    STRENGTH: preferred ? 'preferred' : 'hard',
  }),
});

export type Rule = RecordOf<typeof ruleKind>;
