import { join } from 'node:path';
import type { Registry } from 'prom-client';
import { nobody } from '../gateway/callers.js';
import type { WritePath } from '../gateway/write-path.js';
import { CallMeter, type MeterEvents, type Reading, type Stint } from '../inference/meter.js';
import type { CallHead, Metering } from '../inference/model-call.js';
import { ModelLimits } from '../inference/usage-limits.js';
import { ModelMetrics } from '../inference/usage-metrics.js';
import { UsageOutbox } from '../inference/usage-outbox.js';
import type { CallCounts } from '../journal/call-counts.js';
import { EPOCH_ID } from '../raft-view/keys.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import { messageOf } from '../resources/errors.js';
import type { UsageBatch } from '../resources/stored-usage.js';
import { HOUR_MS } from '../resources/usage-lines.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import type { Running } from '../runtime/teardown.js';
import { startLoop } from '../runtime/waiting.js';

const SEND_EVERY_MS = 3000;
const LAST_SEND_MS = 2000;

interface UsageOptions {
  config: AgentConfig;
  view: View;
  write: WritePath;
  counts: CallCounts;
  log: Log;
  metrics: Registry;
}

function sender({ config, write }: UsageOptions, signal: AbortSignal): (batch: UsageBatch) => Promise<void> {
  return (batch) =>
    new Promise((resolve, reject) => {
      signal.throwIfAborted();
      const giveUp = (): void => reject(signal.reason);
      signal.addEventListener('abort', giveUp);
      write({ identity: nobody, need: { access: 'signed-in' }, command: { op: 'record-usage', dc: config.dc, batch } })
        .then(({ status }) => (status === 200 ? resolve() : reject(new Error(`the leader answered ${status}`))), reject)
        .finally(() => signal.removeEventListener('abort', giveUp));
    });
}

/** A call counts in the hour in which it ended. Its time goes to the hours in which it ran, as a GPU's does. */
function enter(
  outbox: UsageOutbox,
  view: View,
  uid: string,
  { caller, tags }: CallHead,
  reading: Stint | Reading,
): void {
  const { by, callMs } = reading;
  const owner = { project: by.project ?? '', uid };
  const pool = by.internal.pool && (view.get('pools', by.internal.pool)?.row.owner.name ?? by.name);
  const now = Date.now();
  let from = now - callMs;
  for (let end = from - (from % HOUR_MS) + HOUR_MS; end <= now; from = end, end += HOUR_MS)
    outbox.add(owner, from, { key: caller, model: by.name, pool, tags, callMs: end - from });
  if (!('outcome' in reading)) {
    if (now > from) outbox.add(owner, now, { key: caller, model: by.name, pool, tags, callMs: now - from });
    return;
  }
  const { outcome, promptTokens, completionTokens, images } = reading;
  outbox.add(owner, now, {
    key: caller,
    model: by.name,
    pool,
    tags,
    requests: 1,
    failed: Number(outcome === 'failed'),
    aborted: Number(outcome === 'aborted'),
    estimated: Number(reading.estimated),
    promptTokens,
    completionTokens,
    images,
    callMs: now - from,
  });
}

/** Meters this gateway's calls to models, and reports their sums. Stop it after the gateway. */
export async function startUsage(options: UsageOptions): Promise<Metering & Running> {
  const { config, view, log } = options;
  const outbox = await UsageOutbox.open(join(config.dataDir, 'usage.json'), log);
  const limits = new ModelLimits();
  const metrics = new ModelMetrics(options.metrics);
  /** With the uid that the project had when the call came. */
  const underWay = new Map<CallMeter, string>();
  const events: MeterEvents = {
    onFirstToken: (by, seconds) => metrics.firstToken(by, seconds),
    onFailedAttempt: (meter, stint) => enter(outbox, view, underWay.get(meter) ?? '', meter.call, stint),
    onEnd: (meter, reading) => {
      enter(outbox, view, underWay.get(meter) ?? '', meter.call, reading);
      underWay.delete(meter);
      metrics.ended(reading);
      options.counts.noteTokens(meter.call.model.internal.uid, reading.promptTokens, reading.completionTokens);
    },
  };

  const stopping = new AbortController();
  const send = sender(options, stopping.signal);
  let failingSince: number | undefined;
  const onError = (error: unknown): void => {
    if (failingSince === undefined) log.warn({ cause: messageOf(error) }, 'cannot report usage yet');
    failingSince ??= performance.now();
  };
  const pass = async (): Promise<void> => {
    metrics.forgetDeleted(view);
    await outbox.flush(send);
    failingSince = undefined;
  };
  const loop = startLoop(pass, { everyMs: SEND_EVERY_MS, signal: stopping.signal, onError });
  gauge(options.metrics, 'weft_usage_unreported_seconds', 'How long the leader has not taken the usage', () =>
    failingSince === undefined ? 0 : (performance.now() - failingSince) / 1000,
  );

  const admit: ModelLimits['admit'] = (call, model) => {
    try {
      return limits.admit(call, model);
    } catch (error) {
      metrics.refused(model);
      throw error;
    }
  };
  return {
    open: (call) => {
      const meter = new CallMeter(call, admit, events);
      underWay.set(meter, view.get('projects', call.model.project ?? '')?.row.internal.uid ?? '');
      return meter;
    },
    stop: async () => {
      stopping.abort();
      await loop.done;
      for (const meter of [...underWay.keys()]) meter.end('aborted');
      await outbox.save();
      // This agent's own term has ended by now. What no other leader takes is sent after the next start.
      if (view.fresh && view.get('epoch', EPOCH_ID)?.row.dc !== config.dc)
        await outbox.flush(sender(options, AbortSignal.timeout(LAST_SEND_MS * view.slowness))).catch(onError);
    },
  };
}
