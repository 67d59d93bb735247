// One connection to a syslog server.
import { createSocket } from 'node:dgram';
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import { connect, isIP } from 'node:net';
import { connect as connectSecurely, type SecureContext } from 'node:tls';

const DEFAULT_PORTS: Record<string, number> = { 'udp:': 514, 'tcp:': 601, 'tls:': 6514 };
const WAIT_MS = 10_000;
/** The system refuses a longer one, which would then hold up the queue for good. */
const MOST_DATAGRAM_BYTES = 65_507;

export interface SyslogLink {
  readonly closed: boolean;
  /** Settles when the system has taken the messages. Syslog has no acknowledgement. */
  send(messages: readonly Buffer[]): Promise<void>;
  close(): void;
}

async function openDatagrams(host: string, port: number, signal: AbortSignal): Promise<SyslogLink> {
  const { address, family } = await Promise.race([
    lookup(host),
    once(signal, 'abort').then(() => Promise.reject(signal.reason)),
  ]);
  const socket = createSocket(family === 6 ? 'udp6' : 'udp4').on('error', () => link.close());
  const sendOne = (message: Buffer): Promise<void> =>
    new Promise((resolve, reject) =>
      socket.send(message.subarray(0, MOST_DATAGRAM_BYTES), port, address, (error) =>
        error ? reject(error) : resolve(),
      ),
    );
  const link = {
    closed: false,
    send: async (messages: readonly Buffer[]) => void (await Promise.all(messages.map(sendOne))),
    close: (): void => {
      if (!link.closed) socket.close();
      link.closed = true;
    },
  };
  return link;
}

export async function openSyslogLink(
  url: URL,
  secureContext: SecureContext | undefined,
  stopping: AbortSignal,
): Promise<SyslogLink> {
  const host = url.hostname.replace(/^\[|\]$/g, '');
  const port = Number(url.port || DEFAULT_PORTS[url.protocol]);
  const attempt = new AbortController();
  const giveUp = (): void => attempt.abort(new Error(`no connection in ${WAIT_MS / 1000} s`));
  const timer = setTimeout(giveUp, WAIT_MS);
  stopping.addEventListener('abort', giveUp);
  try {
    if (url.protocol === 'udp:') return await openDatagrams(host, port, attempt.signal);
    const secure = url.protocol === 'tls:';
    const socket = secure
      ? connectSecurely({ host, port, secureContext, servername: isIP(host) ? undefined : host })
      : connect({ host, port });
    // Reading is how a close by the server is noticed before the next message is lost to it.
    socket.on('error', () => {}).resume();
    await once(socket, secure ? 'secureConnect' : 'connect', { signal: attempt.signal }).catch((error) => {
      socket.destroy();
      throw attempt.signal.reason ?? error;
    });
    return {
      get closed() {
        return !socket.writable || socket.readableEnded;
      },
      send: (messages) =>
        new Promise((resolve, reject) => {
          const stalled = setTimeout(() => {
            reject(new Error(`it took nothing for ${WAIT_MS / 1000} s`));
            socket.destroy();
          }, WAIT_MS);
          socket.write(
            Buffer.concat(messages.flatMap((message) => [Buffer.from(`${message.length} `), message])),
            (error) => {
              clearTimeout(stalled);
              if (error) reject(error);
              else resolve();
            },
          );
        }),
      close: () => void socket.destroy(),
    };
  } finally {
    clearTimeout(timer);
    stopping.removeEventListener('abort', giveUp);
  }
}
