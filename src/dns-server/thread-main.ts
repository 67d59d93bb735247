// What the DNS thread runs.
import { type MessagePort, parentPort, receiveMessageOnPort, workerData } from 'node:worker_threads';
import { messageOf } from '../resources/errors.js';
import { hangWithAgent } from '../runtime/pulse.js';
import type { Pulsed, ThreadStart } from '../runtime/threads.js';
import { type Authority, startAuthority } from './authority.js';
import type { ThreadData } from './thread.js';

async function serve(agent: MessagePort, data: ThreadData & Pulsed): Promise<void> {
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
    // A hung agent's zone grows old, and still lists that agent as healthy.
    hangWithAgent(data.pulse);
  } catch (error) {
    start = { failure: messageOf(error) };
  }
  agent.postMessage(start);
}

if (parentPort) await serve(parentPort, workerData);
