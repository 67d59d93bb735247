import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import type { Registry } from 'prom-client';
import { Agent } from 'undici';
import { openModelDoor } from '../inference/door.js';
import type { Metering, RemoteModels } from '../inference/model-call.js';
import { AuditLog } from '../journal/audit-log.js';
import { applianceName } from '../resources/addressing.js';
import type { AgentConfig } from '../resources/config.js';
import { MiB, parseDuration } from '../resources/quantity.js';
import type { Log } from '../runtime/log.js';
import { gauge } from '../runtime/metrics.js';
import { Outbound } from '../runtime/outbound.js';
import { assemble, type Running, type Teardown } from '../runtime/teardown.js';
import { openFrontDoors } from '../serving/front-doors.js';
import type { EnginePath, StoredPath, WarmPath } from '../serving/paths.js';
import { createApp } from './app.js';
import { BodyDeadlines } from './body-deadlines.js';
import { ChartPins } from './chart-pins.js';
import { acceptConnections, type Handlers, refuseConnection } from './connections.js';
import { serveConsole } from './console-files.js';
import { admitOrigins, gatewayOrigins } from './cross-origin.js';
import { ImagePins } from './image-pins.js';
import { invokersOf } from './invokers.js';
import { JwksCache } from './jwks-cache.js';
import type { Services } from './operation.js';
import { watchOwnCertificate } from './operator-certificate.js';
import { discardRest } from './replies.js';
import { sharedCatchUp } from './shared-catch-up.js';
import { Syslog } from './syslog.js';
import { TokenVerifier } from './tokens.js';
import { uploadsFolder } from './uploads.js';
import { WeightPins } from './weight-pins.js';
import { withShares } from './write-shares.js';

type GatewayParts = Omit<Services, 'tokens' | 'pins'> & {
  tools: { skopeo: string; findHelm(): Promise<string> };
  paths: { warm: WarmPath & EnginePath; stored: StoredPath };
  models: { remotes: RemoteModels; metering: Metering };
};

interface Plumbing {
  outbound: Outbound;
  log: Log;
  metrics: Registry;
  teardown: Teardown;
}

async function openIssuerKeys({ oidc, dataDir }: AgentConfig, plumbing: Plumbing): Promise<JwksCache> {
  const { outbound, log, metrics, teardown } = plumbing;
  const dispatcher = new Agent({ maxResponseSize: MiB, connect: outbound.connector() });
  const maxAgeMs = parseDuration(oidc.maxKeyAge);
  const jwks = await JwksCache.open({
    issuer: oidc.issuer,
    file: join(dataDir, 'jwks.json'),
    refreshMs: parseDuration(oidc.keyRefresh),
    maxAgeMs,
    dispatcher,
    log,
    signal: teardown.signal,
  });
  teardown.defer(async () => {
    await dispatcher.destroy();
    await jwks.settled();
  });
  gauge(metrics, 'weft_jwks_age_seconds', "Time since the issuer's keys were last fetched", () => jwks.ageMs / 1000);
  gauge(metrics, 'weft_jwks_max_age_seconds', 'The age at which they are no longer trusted', () => maxAgeMs / 1000);
  return jwks;
}

function openAuditLog(config: AgentConfig, file: string, { outbound, log, metrics, teardown }: Plumbing): AuditLog {
  const audit = new AuditLog(file, log);
  teardown.defer(() => audit.close());
  const url = config.audit.syslog;
  if (url) {
    const hostname = applianceName(config.dc, config.zone);
    const syslog = teardown.add(new Syslog({ url, hostname, secureContext: outbound.secureContext, log, metrics }));
    audit.written.listen(({ time, line }) => syslog.send(time, line));
  }
  return audit;
}

function createPins(
  parts: Pick<Services, 'view' | 'blobs' | 'config' | 'pki' | 'replica'>,
  tools: GatewayParts['tools'],
  { outbound, log }: Plumbing,
): Services['pins'] {
  const catchUp = (): Promise<unknown> => parts.replica.catchUp();
  const images = new ImagePins(parts.view, parts.pki.keyring, tools, outbound, catchUp);
  const weights = new WeightPins(parts.view, parts.pki.keyring, outbound, catchUp);
  const charts = new ChartPins(parts, images, tools.findHelm, log);
  return {
    async pin(records) {
      const found = await Promise.all([images.pin(records), weights.pin(records), charts.pin(records)]);
      return found.some(Boolean) ? Object.assign({}, ...found) : undefined;
    },
  };
}

export function startGateway(
  { tools, paths, models, ...parts }: GatewayParts,
  addresses: readonly string[],
  log: Log,
  metrics: Registry,
): Promise<Running> {
  const { oidc, limits } = parts.config;
  return assemble(async (teardown) => {
    const outbound = await Outbound.read(parts.config);
    const plumbing = { outbound, log, metrics, teardown };
    const own = await watchOwnCertificate(parts.config, log, metrics, teardown.signal);
    const jwks = await openIssuerKeys(parts.config, plumbing);
    const audit = openAuditLog(parts.config, parts.journal.auditFile, plumbing);
    await rm(uploadsFolder(parts.config), { recursive: true, force: true });

    const requestTimeout = parseDuration(limits.requestTime);
    const deadlines = new BodyDeadlines(requestTimeout, ({ socket }) =>
      refuseConnection('ERR_HTTP_REQUEST_TIMEOUT', socket, limits.token),
    );
    const pins = createPins(parts, tools, plumbing);
    const tokens = new TokenVerifier(oidc, jwks, parts.pki.adminPublicKey, parts.replica);
    const services = { ...parts, pins, tokens, write: withShares(parts.write, parts.view.slowness) };
    const doors = openFrontDoors({
      ...paths,
      config: parts.config,
      view: parts.view,
      identify: invokersOf(services),
      counts: parts.journal.counts,
      catchUp: sharedCatchUp(parts.replica),
      deadlines,
      log,
      metrics,
      signal: teardown.signal,
    });
    const { entrance, bodies } = doors;
    const takeModelCall = openModelDoor({
      ...models,
      entrance,
      bodies,
      deadlines,
      view: parts.view,
      engines: paths.warm,
      counts: parts.journal.counts,
      keyring: parts.pki.keyring,
      log,
      signal: teardown.signal,
    });
    const takeApiCall = createApp(services, { audit, deadlines, entrance }, log, metrics);
    const origins = gatewayOrigins(parts.config);
    const takePreflight = admitOrigins(origins);
    const issuerOrigins = (): string[] => [oidc.issuer, ...jwks.tokenUrls].map((url) => new URL(url).origin);
    const takeFileCall = serveConsole(() => [...new Set([...origins, ...issuerOrigins()])], log);
    const handlers: Handlers = {
      onRequest(incoming, outgoing, upgrade) {
        if (takePreflight(incoming, outgoing)) return discardRest(incoming, outgoing);
        if (doors.takeCall(incoming, outgoing, upgrade) || takeModelCall(incoming, outgoing, upgrade)) return;
        if (!upgrade) deadlines.start(incoming);
        if (!takeFileCall(incoming, outgoing)) takeApiCall(incoming, outgoing);
      },
      onHttp2: doors.takeHttp2,
    };
    teardown.add(await acceptConnections(parts.config, addresses, { cluster: parts.pki.tls, own }, handlers));
    return {};
  });
}
