import type { SecureContext } from 'node:tls';
import { Counter, type Registry } from 'prom-client';
import { messageOf } from '../resources/errors.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { Notifier, pause } from '../runtime/waiting.js';
import { openSyslogLink, type SyslogLink } from './syslog-link.js';

/** The facility "log audit" (13), and the severity "informational" (6). */
const PRIORITY = 13 * 8 + 6;
const MOST_QUEUED = 10_000;
const MOST_AT_ONCE = 128;
const RETRY_MS = 1000;
const FLUSH_MS = 1000;
/** A firewall may forget a quiet connection without a word, and the next line would be lost in it. */
const IDLE_MS = 60_000;

export interface SyslogOptions {
  url: string;
  /** This appliance's name. */
  hostname: string;
  secureContext: SecureContext | undefined;
  log: Log;
  metrics: Registry;
}

/** Sends lines to a syslog server as RFC 5424 messages, in order and in the background. */
export class Syslog {
  readonly #queue: Buffer[] = [];
  readonly #changed = new Notifier();
  readonly #stopping = new AbortController();
  readonly #dropped: Counter;
  readonly #done: Promise<void>;
  #link: SyslogLink | undefined;

  constructor(private readonly options: SyslogOptions) {
    const { metrics } = options;
    this.#dropped = new Counter({
      name: 'weft_syslog_dropped_total',
      help: 'Audit lines that were not sent to syslog, because its queue was full',
      registers: [metrics],
    });
    gauge(metrics, 'weft_syslog_queued', 'Audit lines that wait for syslog', () => this.#queue.length);
    this.#done = this.#keepSending();
  }

  /** `time` is in ISO 8601. */
  send(time: string, line: string): void {
    if (this.#queue.length >= MOST_QUEUED) {
      this.#dropped.inc();
      return;
    }
    this.#queue.push(Buffer.from(`<${PRIORITY}>1 ${time} ${this.options.hostname} weft - audit - ${line}`));
    this.#changed.notify();
  }

  async stop(): Promise<void> {
    await this.#changed.until(() => this.#queue.length === 0, FLUSH_MS);
    this.#stopping.abort();
    this.#link?.close();
    await this.#done;
    if (this.#queue.length > 0)
      this.options.log.warn({ lines: this.#queue.length }, 'audit lines did not reach syslog');
  }

  async #keepSending(): Promise<void> {
    const { url, secureContext, log } = this.options;
    const { signal } = this.#stopping;
    let failure: string | undefined;
    while (!signal.aborted) {
      await this.#changed.until(() => this.#queue.length > 0, IDLE_MS, signal);
      const batch = this.#queue.slice(0, MOST_AT_ONCE);
      if (batch.length === 0 || this.#link?.closed) this.#disconnect();
      if (batch.length === 0 || signal.aborted) continue;
      try {
        this.#link ??= await openSyslogLink(new URL(url), secureContext, signal);
        await this.#link.send(batch);
        this.#queue.splice(0, batch.length);
        this.#changed.notify();
        failure = undefined;
        // A write that the system takes at once never yields, and a long queue would hold up requests.
        await new Promise(setImmediate);
      } catch (error) {
        this.#disconnect();
        if (!signal.aborted && failure !== messageOf(error))
          log.warn({ cause: messageOf(error) }, 'cannot send to syslog');
        failure = messageOf(error);
        await pause(RETRY_MS, signal);
      }
    }
    this.#disconnect();
  }

  #disconnect(): void {
    this.#link?.close();
    this.#link = undefined;
  }
}
