// What the DNS thread runs.
import { type MessagePort, parentPort, receiveMessageOnPort, workerData } from 'node:worker_threads';
import { messageOf } from '../resources/errors.js';
import type { ThreadStart } from '../runtime/threads.js';
import { type Authority, startAuthority } from './authority.js';
import type { ThreadData } from './thread.js';

const CHECKS_UNTIL_HUNG = 8;

/**
 * A hung agent's zone grows old, and still lists that agent as healthy. So this thread hangs with it, and resolvers
 * turn to another appliance.
 */
function hangWithAgent({ pulse, hungAfterMs }: ThreadData): void {
  let last = Atomics.load(pulse, 0);
  let missed = 0;
  setInterval(() => {
    const now = Atomics.load(pulse, 0);
    missed = now === last ? missed + 1 : 0;
    last = now;
    if (missed >= CHECKS_UNTIL_HUNG) Atomics.wait(pulse, 0, last);
  }, hungAfterMs / CHECKS_UNTIL_HUNG);
}

async function serve(agent: MessagePort, data: ThreadData): Promise<void> {
  let authority: Authority | undefined;
  let seen = 0;
  // The event loop might take a query ahead of a change that was sent before it.
  const beforeAnswer = (): void => {
    const sent = Atomics.load(data.sent, 0);
    if (sent === seen) return;
    seen = sent;
    for (let next = receiveMessageOnPort(agent); next; next = receiveMessageOnPort(agent))
      authority?.change(next.message);
  };
  let start: ThreadStart = {};
  try {
    authority = await startAuthority(data.settings, { beforeAnswer, onError: (error) => agent.postMessage(error) });
    agent.on('message', authority.change);
    hangWithAgent(data);
  } catch (error) {
    start = { failure: messageOf(error) };
  }
  agent.postMessage(start);
}

if (parentPort) await serve(parentPort, workerData);
