import { createReadStream } from 'node:fs';
import type { Client, MethodDefinition } from '@grpc/grpc-js';
import { hostCertificateName, hostPort } from '../resources/addressing.js';
import { WeftError } from '../resources/errors.js';
import { MiB } from '../resources/quantity.js';
import { type ApplianceState, applianceService, type FilePart, type TryRequest } from '../rpc/appliance-contract.js';
import { detailsOf, isRefusal, writeAll } from '../rpc/streams.js';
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
    return this.#unary(applianceService.getAppliance, {});
  }

  tryRelease(request: TryRequest): Promise<ApplianceState> {
    return this.#unary(applianceService.tryRelease, request);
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
    const { path: route, requestSerialize, responseDeserialize } = applianceService.storeFile;
    await this.#call<object>((client, done) => {
      const deadline = Date.now() + UPLOAD_MS;
      const call = client.makeClientStreamRequest(route, requestSerialize, responseDeserialize, { deadline }, done);
      writeAll(call, parts(), AbortSignal.timeout(UPLOAD_MS)).then(() => call.end(), done);
    });
  }

  #unary<Request, Response>(method: MethodDefinition<Request, Response>, request: Request): Promise<Response> {
    const { path, requestSerialize, responseDeserialize } = method;
    return this.#call((client, done) =>
      client.makeUnaryRequest(
        path,
        requestSerialize,
        responseDeserialize,
        request,
        { deadline: Date.now() + CALL_MS },
        done,
      ),
    );
  }

  async #call<Response>(
    start: (client: Client, done: (error: unknown, response?: Response) => void) => void,
  ): Promise<Response> {
    const { name, address, port } = this.place;
    const client = dialRpc(this.place, this.tls, { name: hostCertificateName(name) });
    try {
      return await new Promise((resolve, reject) =>
        start(client, (error, response) => (response ? resolve(response) : reject(error))),
      );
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
