// Who holds what on each host, as the API shows it.

import { z } from 'zod';

const amountsSchema = z.object({ vcpu: z.int(), ramBytes: z.number() });

const seatSchema = z.object({
  address: z.string(),
  type: z.string(),
  card: z.string().optional().describe('For a MIG slice, the card that it is cut from.'),
  state: z.enum(['free', 'held', 'out-of-service']),
  problem: z.string().optional().describe('Why it is out of service, or will be once it is let go.'),
  holder: z
    .object({
      project: z.string().optional(),
      name: z.string().optional(),
      owner: z.string().optional().describe('The function, task or model that runs it, as KIND/NAME.'),
      leftOver: z
        .literal(true)
        .optional()
        .describe('A stray, or a guest that has moved and is not yet known to be gone.'),
    })
    .optional(),
});
export type GpuSeat = z.output<typeof seatSchema>;

const hostSchema = z.object({
  name: z.string(),
  az: z.string(),
  rack: z.string().optional(),
  phase: z.string(),
  cordoned: z.boolean(),
  draining: z.boolean(),
  hold: z.string().optional().describe('One that it is under.'),
  capacity: amountsSchema,
  used: amountsSchema,
  microvms: z.int().describe('Those that have a disk there, running or not.'),
  projects: z.array(z.string()).describe('Whose they are.'),
  gpus: z.array(seatSchema),
});
export type HostOccupancy = z.output<typeof hostSchema>;

export const occupancySchema = z.object({ items: z.array(hostSchema) }).meta({ id: 'Occupancy' });
export type Occupancy = z.output<typeof occupancySchema>;
