import { once } from 'node:events';
import type { Duplex } from 'node:stream';
import { z } from 'zod';
import { sessionsOf } from '../control/host-calls.js';
import { requireRecord } from '../control/records.js';
import { WeftError } from '../resources/errors.js';
import { collectionPath } from '../resources/kind.js';
import { microVmKind } from '../resources/microvm.js';
import { portSchema } from '../resources/names.js';
import { execSchema, type SessionInput, type SessionRequest } from '../resources/session.js';
import { type Frame, outputFrame, readInput } from '../resources/session-frames.js';
import { parseJson, validate } from '../resources/validation.js';
import type { Call, Operation, Upgraded } from './operation.js';

const FIRST_MESSAGE_MS = 30_000;

const connectQuerySchema = z.strictObject({
  port: z.coerce.number().pipe(portSchema).describe('A TCP port of the guest. It need not be published.'),
});

function session(call: Call, requestOf: (first: () => Promise<Frame>) => Promise<SessionRequest>): Upgraded {
  const open = sessionsOf(call.services, requireRecord(call.services.view, 'microvms', call).row);
  const converse = async (socket: Duplex, signal: AbortSignal): Promise<void> => {
    const frames: AsyncIterableIterator<Frame> = socket.iterator({ destroyOnReturn: false });
    let flaw: unknown;
    const first = async (): Promise<Frame> => {
      const timer = setTimeout(() => socket.destroy(), FIRST_MESSAGE_MS);
      return (await frames.next().finally(() => clearTimeout(timer))).value ?? '';
    };
    async function* inputs(): AsyncGenerator<SessionInput> {
      try {
        for await (const frame of frames) yield readInput(frame);
      } catch (error) {
        flaw = error;
        throw error;
      }
    }
    try {
      const outputs = await open(await requestOf(first), inputs(), signal);
      socket.write(outputFrame({ opened: true }));
      for await (const output of outputs)
        if (!socket.write(outputFrame(output))) await once(socket, 'drain', { signal });
    } catch (error) {
      const cause = signal.aborted
        ? new WeftError('unauthenticated', 'the token has expired, or the grant was taken away')
        : (flaw ?? error);
      if (socket.writable && cause instanceof WeftError) socket.write(outputFrame({ error: cause.toProblem() }));
    }
  };
  return { converse };
}

export function sessionRoutes(): Operation[] {
  const path = `${collectionPath(microVmKind, '{project}')}/{name}`;
  const common = { tag: microVmKind.name, method: 'get', access: microVmKind.access.write, audited: true } as const;
  return [
    {
      ...common,
      id: 'execInMicroVM',
      path: `${path}/exec`,
      summary: 'Run a program in a running microVM, over a WebSocket',
      answers: { 101: { description: 'The first message from the caller is this JSON', schema: execSchema } },
      handle: (call) =>
        session(call, async (first) => ({ exec: validate(execSchema, parseJson(String(await first()), 8)) })),
    },
    {
      ...common,
      id: 'connectToMicroVM',
      path: `${path}/connect`,
      summary: 'Open a TCP connection to a port of a running microVM, over a WebSocket',
      query: connectQuerySchema,
      answers: { 101: { description: 'Binary messages carry the bytes' } },
      handle: (call) => session(call, async () => call.query(connectQuerySchema)),
    },
  ];
}
