import { codeOf, messageOf } from '../resources/errors.js';
import { expiryOf, needsRenewal } from '../runtime/certificates.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { Notifier, pause } from '../runtime/waiting.js';
import { joinCluster, renewCertificate, saveIdentity } from './identity.js';
import type { JoinOptions } from './joining.js';

const CHECK_MS = { least: 500, afterFailure: 2000, most: 60_000 };

/** Replaces `tls.cert` whenever it is due. It adds `tls.renewed`, so start it before whatever listens to that. */
export function startRenewal(tls: MutualTls, { dir, config, connection, log }: JoinOptions): Running {
  tls.renewed ??= new Notifier();
  const stopping = new AbortController();
  const { signal } = stopping;

  const obtain = (): Promise<string> =>
    renewCertificate(config.name, tls.key, connection, signal).catch((refusal) => {
      if (codeOf(refusal) !== 'unauthenticated') throw refusal;
      // With an expired certificate the uplink never hears that the host was removed, so it cannot try a new token.
      return joinCluster(dir, config, connection, signal).then(
        ({ cert }) => cert,
        () => Promise.reject(refusal),
      );
    });

  const run = async (): Promise<void> => {
    let failure: string | undefined;
    while (!signal.aborted) {
      try {
        if (needsRenewal(tls.cert)) {
          tls.cert = await obtain();
          tls.renewed?.notify();
          log.info({ expiresAt: new Date(expiryOf(tls.cert)).toISOString() }, "renewed this host's certificate");
          // Last, so that a full disk does not cut the host off. One that was not saved is renewed again at the next start.
          await saveIdentity(dir, config.name, tls);
        }
        failure = undefined;
      } catch (error) {
        if (!signal.aborted && failure !== messageOf(error))
          log.warn({ cause: messageOf(error) }, "cannot renew this host's certificate");
        failure = messageOf(error);
      }
      const leastMs = failure === undefined ? CHECK_MS.least : CHECK_MS.afterFailure;
      await pause(Math.min(CHECK_MS.most, Math.max(leastMs, (expiryOf(tls.cert) - Date.now()) / 10)), signal);
    }
  };
  const done = run();
  return {
    stop: () => {
      stopping.abort();
      return done;
    },
  };
}
