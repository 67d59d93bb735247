import { existsSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { setFlagsFromString } from 'node:v8';
import type { ClientOptions } from '../client/transport.js';
import { WeftClient } from '../client/weft-client.js';
import { configuredDevDir, defaultDevDir, devPaths } from '../dev/layout.js';
import { type ClientConfig, clientConfigSchema } from '../resources/config.js';
import { WeftError } from '../resources/errors.js';
import { readConfig } from '../runtime/config-file.js';
import { readRequired, userFolder } from '../runtime/files.js';
import { sha256 } from '../runtime/secrets.js';
import type { Format } from './output.js';
import { currentToken, readLogin } from './sign-in-store.js';
import { shellWord, tell } from './terminal.js';

/** The options that every command takes. */
export interface Globals {
  output: Format;
  project?: string;
}

export interface Connection {
  options: ClientOptions;
  /** Where the sign-in to this cluster is kept. A token is never sent to another cluster than the one it is for. */
  loginFile: string;
}

export interface Context extends Connection {
  client: WeftClient;
  project: string;
  token(): Promise<string>;
}

/** The file that `weft login --server` writes. */
export function ownConfigFile(): string {
  return resolve(process.env.WEFT_CONFIG || join(userFolder('CONFIG'), 'client.yaml'));
}

/** WEFT_CONFIG; else the user's own file; else the local dev cluster's. */
export async function findConfig(): Promise<ClientConfig> {
  const named = configuredDevDir();
  if (named && !existsSync(devPaths(named).ready))
    throw new WeftError(
      'environment',
      `WEFT_CONFIG names the dev cluster in ${named}, which is not running: start it with "weft dev --dir ${shellWord(named)}", or unset WEFT_CONFIG`,
    );
  if (process.env.WEFT_CONFIG || existsSync(ownConfigFile())) return readConfig(ownConfigFile(), clientConfigSchema);
  const dev = devPaths(defaultDevDir());
  if (existsSync(dev.ready)) return readConfig(dev.clientConfig, clientConfigSchema);
  const advice =
    'start a local one with "weft dev" ("npm start" in a clone), sign in with "weft login --server URL", or set WEFT_CONFIG';
  throw new WeftError('environment', `there is no cluster to talk to: ${advice}`);
}

export async function connectionOf({ servers, zone, dnsServers, caFile }: ClientConfig): Promise<Connection> {
  const ca = caFile && (await readRequired(caFile, 'the CA certificate'));
  if (ca !== undefined && !ca.includes('BEGIN CERTIFICATE'))
    throw new WeftError('invalid', `${caFile} holds no certificate in PEM`);
  const onStale = (seconds: number): void =>
    tell(`warning: no gateway reaches a quorum, so this may be ${seconds} s out of date`);
  const id = sha256(JSON.stringify([servers, zone, dnsServers, ca])).slice(0, 20);
  return {
    options: { servers, zone, dnsServers, ca, onStale, timeoutMs: 15_000 },
    loginFile: join(userFolder('STATE'), 'logins', `${id}.json`),
  };
}

export async function openContext(globals: Globals): Promise<Context> {
  // V8 would optimize undici's HTTP parser in the background, and the command could not exit for another 200 ms.
  setFlagsFromString('--liftoff-only');
  const config = await findConfig();
  const connection = await connectionOf(config);
  const token = async (): Promise<string> => {
    if (process.env.WEFT_TOKEN) return process.env.WEFT_TOKEN.trim();
    if (await readLogin(connection.loginFile)) return currentToken(connection.loginFile);
    if (config.tokenFile) return (await readRequired(config.tokenFile, 'tokenFile')).trim();
    throw new WeftError('unauthenticated', 'you are not signed in: run "weft login", or set WEFT_TOKEN');
  };
  const project = globals.project ?? (process.env.WEFT_PROJECT || config.project || 'default');
  return { ...connection, project, token, client: new WeftClient({ ...connection.options, token }) };
}
