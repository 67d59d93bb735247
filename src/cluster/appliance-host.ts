import { createReadStream } from 'node:fs';
import type { Client } from '@grpc/grpc-js';
import { hostCertificateName, hostPort } from '../resources/addressing.js';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { type ApplianceState, applianceService, type FilePart, type TryRequest } from '../rpc/appliance-contract.js';
import { askOnce, detailsOf, isRefusal, sendAll } from '../rpc/streams.js';
import { dialRpc } from '../rpc/transport.js';
import { createKey, issueCertificate } from '../runtime/certificates.js';
import type { MutualTls } from '../runtime/pki.js';
import type { ClusterFolder } from './cluster-folder.js';
import { operatorName } from './operator.js';

const CALL_MS = 15_000;
const UPLOAD_MS = 3_600_000;
const CERTIFICATE_MS = 86_400_000;

/** The node daemon that runs one DC's appliance. Each call connects anew, since a new bundle restarts that daemon. */
export class ApplianceHost {
  private constructor(
    readonly place: ClusterFolder['hosts'][number],
    private readonly tls: MutualTls,
  ) {}

  static async allOf({ hosts, keys }: ClusterFolder): Promise<ApplianceHost[]> {
    const key = createKey();
    const subject = { name: operatorName(), altNames: ['operator.weft.invalid'], publicKey: key };
    const tls = { key, cert: await issueCertificate(keys.agentsCa, subject, CERTIFICATE_MS), ca: keys.hostsCa.cert };
    return hosts.map((place) => new ApplianceHost(place, tls));
  }

  state(): Promise<ApplianceState> {
    return this.#call((client) => askOnce(client, applianceService.getAppliance, {}, CALL_MS));
  }

  tryRelease(request: TryRequest): Promise<ApplianceState> {
    return this.#call((client) => askOnce(client, applianceService.tryRelease, request, CALL_MS));
  }

  async storeFile(path: string, sha256: string, onSent: (bytes: number) => void): Promise<void> {
    async function* parts(): AsyncGenerator<FilePart> {
      yield { sha256, data: Buffer.alloc(0) };
      const file = createReadStream(path, { highWaterMark: MiB });
      for await (const data of file) {
        yield { data };
        onSent(file.bytesRead);
      }
    }
    await this.#call((client) => sendAll(client, applianceService.storeFile, parts(), UPLOAD_MS));
  }

  async #call<Response>(ask: (client: Client) => Promise<Response>): Promise<Response> {
    const { name, address, port } = this.place;
    const client = dialRpc(this.place, this.tls, { name: hostCertificateName(name) });
    try {
      return await ask(client);
    } catch (error) {
      throw isRefusal(error)
        ? new WeftError('conflict', `host ${name} refuses: ${detailsOf(error)}`)
        : new WeftError(
            'host_unreachable',
            `host ${name} does not answer at ${hostPort(address, port)} (${detailsOf(error).trim()})`,
          );
    } finally {
      client.close();
    }
  }
}
