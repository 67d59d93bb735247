import type { ServerDuplexStream, ServerWritableStream, UntypedServiceImplementation } from '@grpc/grpc-js';
import { WeftError } from '../resources/errors.js';
import { applianceService } from '../rpc/appliance-contract.js';
import {
  type AttachInput,
  type AttachOutput,
  attachMethod,
  type Chunk,
  type LogsRequest,
  logsMethod,
} from '../rpc/contract.js';
import { fleetService } from '../rpc/fleet-contract.js';
import { answerWith, asChunks } from '../rpc/streams.js';
import { type OutputPart, type OutputRequest, outputMethod } from '../rpc/task-contract.js';
import { serveRpc } from '../rpc/transport.js';
import type { Endpoint } from '../runtime/listen.js';
import type { MutualTls } from '../runtime/pki.js';
import type { Running } from '../runtime/teardown.js';
import { readConsole } from '../vmm/console-log.js';
import type { Guests } from './guests.js';
import { readOutput } from './task-results.js';

/** What agents call on a host. `tls.ca` is the agents' CA, so another host cannot. */
export function serveHost(
  endpoint: Endpoint,
  tls: MutualTls,
  guests: Guests,
  { appliance, fleet }: Partial<Record<'appliance' | 'fleet', UntypedServiceImplementation | undefined>> = {},
): Promise<Running> {
  const logs = (call: ServerWritableStream<LogsRequest, Chunk>): Promise<void> =>
    answerWith(call, async (signal) => {
      const { uid, follow, tail } = call.request;
      return asChunks(
        readConsole(guests.folderOf(uid), { tail, follow: () => follow && guests.isActive(uid) }, signal),
      );
    });
  const attach = (call: ServerDuplexStream<AttachInput, AttachOutput>): Promise<void> =>
    answerWith(call, async (signal) => {
      const inputs: AsyncIterableIterator<AttachInput> = call.iterator({ destroyOnReturn: false });
      const { open }: AttachInput = (await inputs.next()).value ?? {};
      const guest = open && guests.find(open.uid, open.instance);
      if (!guest) throw new WeftError('conflict', 'the microVM is not running');
      return guest.openSession(open, inputs, signal);
    });
  const output = (call: ServerWritableStream<OutputRequest, OutputPart>): Promise<void> =>
    answerWith(call, async (signal) => readOutput(guests.folderOf(call.request.uid), signal));
  return serveRpc('the host service', endpoint, tls, (server) => {
    server.addService({ logs: logsMethod, attach: attachMethod, output: outputMethod }, { logs, attach, output });
    if (fleet) server.addService(fleetService, fleet);
    if (appliance) server.addService(applianceService, appliance);
  });
}
