import { once } from 'node:events';
import { Metadata, type ServerWritableStream, status } from '@grpc/grpc-js';
import { messageOf } from '../resources/errors.js';
import { type LogChunk, type LogsRequest, logsMethod } from '../rpc/contract.js';
import { serveRpc } from '../rpc/transport.js';
import type { Endpoint } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { readConsole } from '../vmm/console-log.js';
import type { Guests } from './guests.js';

/** What agents call on a host. `tls.ca` is the agents' CA, so another host cannot. */
export function serveHost(endpoint: Endpoint, tls: MutualTls, guests: Guests): Promise<Running> {
  const logs = async (call: ServerWritableStream<LogsRequest, LogChunk>): Promise<void> => {
    const { uid, follow, tail } = call.request;
    const cancelled = new AbortController();
    const { signal } = cancelled;
    call.on('cancelled', () => cancelled.abort());
    call.sendMetadata(new Metadata());
    try {
      for await (const data of readConsole(
        guests.folderOf(uid),
        { tail, follow: () => follow && guests.isActive(uid) },
        signal,
      )) {
        if (!call.write({ data })) await once(call, 'drain', { signal });
      }
      call.end();
    } catch (error) {
      if (!signal.aborted) call.emit('error', { code: status.INTERNAL, details: messageOf(error) });
    }
  };
  return serveRpc('the host service', endpoint, tls, (server) => server.addService({ logs: logsMethod }, { logs }));
}
