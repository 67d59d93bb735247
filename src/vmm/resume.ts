// Takes a QEMU that waits for a snapshot to a running guest with an identity of its own.
import { messageOf, WeftError } from '../resources/errors.js';
import { isAlive } from '../runtime/processes.js';
import { Notifier, pause } from '../runtime/waiting.js';
import { type Channel, initStateOf, openChannel } from './channel.js';
import type { Link } from './guest-network.js';
import type { GuestRecord } from './guest-record.js';
import { resumeSteps } from './guest-setup.js';
import { connectMonitor, leaveOutRam } from './monitor.js';
import { snapshotDescriptors } from './qemu-args.js';
import { lastComplaint } from './qemu-log.js';

const POLL_MS = 4;

/** Gives the connection to the guest's init. If it throws, QEMU may still be there. */
export async function resumeGuest(
  dir: string,
  { process, launch }: GuestRecord,
  link: Link,
  timeoutMs: number,
  signal: AbortSignal,
): Promise<Channel> {
  const deadline = performance.now() + timeoutMs;
  const persist = async <Result>(attempt: () => Promise<Result | undefined>, what: string): Promise<Result> => {
    for (;;) {
      const result = await attempt();
      if (result) return result;
      if (signal.aborted || performance.now() > deadline || !process || !isAlive(process))
        throw new WeftError('environment', what);
      await pause(POLL_MS);
    }
  };
  const heard = new Notifier();
  let answer: true | string | undefined;
  const hear = (word: true | string): boolean => {
    answer ??= word;
    heard.notify();
    return true;
  };
  const listen: Parameters<typeof openChannel>[1] = (message) => {
    const state = message.stream === 0 ? initStateOf(message) : undefined;
    if (state?.say === 'failed') return hear(state.reason);
    if (state?.say === 'exited') return hear('the command ended at once');
    return message.verb === 'resumed' && hear(true);
  };

  let channel: Channel | undefined;
  try {
    // Connected before the guest runs, so that its init sees no break.
    channel = await persist(() => openChannel(dir, listen).catch(() => undefined), 'QEMU did not start');
    void channel.closed.then(() => hear('the guest crashed'));
    const monitor = await connectMonitor(dir, signal, deadline - performance.now());
    try {
      await leaveOutRam(monitor);
      await monitor.execute('migrate-incoming', { uri: `fd:${snapshotDescriptors.state}` });
      await persist(
        async () => (await monitor.execute('query-status')) === 'running',
        'QEMU did not load the snapshot',
      );
    } finally {
      monitor.close();
    }
    channel.send('resume', 0, resumeSteps(launch, link));
    await heard.until(() => answer !== undefined, deadline - performance.now(), signal);
    if (answer !== true) throw new WeftError('environment', answer ?? "the guest's init does not answer");
    return channel;
  } catch (error) {
    channel?.close();
    const said = await lastComplaint(dir);
    throw new WeftError('environment', said ? `${messageOf(error)}: ${said}` : messageOf(error));
  }
}
