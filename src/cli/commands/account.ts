import { existsSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { resolve } from 'node:path';
import { stringify } from 'yaml';
import { WeftClient } from '../../client/weft-client.js';
import { type ClientConfig, clientConfigSchema } from '../../resources/config.js';
import { messageOf } from '../../resources/errors.js';
import type { Caller } from '../../resources/messages.js';
import { readConfig } from '../../runtime/config-file.js';
import { writeAtomic } from '../../runtime/files.js';
import { connectionOf, findConfig, type Globals, openContext, ownConfigFile } from '../context.js';
import { print, printTable } from '../output.js';
import { readLogin, saveLogin } from '../sign-in-store.js';
import { tell } from '../terminal.js';

function printCaller({ output }: Globals, caller: Caller): void {
  const { user, subject, email, admin, projects, apiKey } = caller;
  const roles = admin
    ? 'cluster admin'
    : Object.entries(apiKey ? { [apiKey.project]: apiKey.role } : projects)
        .map(([project, role]) => `${project}: ${role}`)
        .join(', ');
  print(output, caller, () => printTable([{ USER: user, SUBJECT: subject, EMAIL: email, ROLES: roles || 'none' }]));
}

/** With a new server, nothing of the old cluster is kept but the project: above all, not its token file. */
async function configFor({ server, ca }: { server?: string; ca?: string }): Promise<ClientConfig> {
  const caFile = ca === undefined ? undefined : resolve(ca);
  if (!server) return { ...(await findConfig()), ...(caFile && { caFile }) };
  const old = existsSync(ownConfigFile()) ? await readConfig(ownConfigFile(), clientConfigSchema) : undefined;
  if (old?.servers?.includes(server)) return { ...old, caFile: caFile ?? old.caFile };
  return { version: 1, servers: [server], caFile, project: old?.project };
}

export async function login(options: Globals & { server?: string; ca?: string }): Promise<void> {
  const config = await configFor(options);
  const connection = await connectionOf(config);
  const cluster = await new WeftClient(connection.options).wellKnown();
  const { deviceLogin } = await import('../oidc.js');
  const signedIn = await deviceLogin(cluster, (url, code) =>
    tell(`Open ${url}\nand confirm the code ${code}. Waiting...`),
  );
  const caller = await new WeftClient({ ...connection.options, token: signedIn.token }).whoami();
  await saveLogin(connection.loginFile, signedIn);
  if (options.server || options.ca) await writeAtomic(ownConfigFile(), stringify(config));
  tell(process.env.WEFT_TOKEN ? 'Signed in, but WEFT_TOKEN is set and is used instead.' : 'Signed in.');
  printCaller(options, caller);
}

export async function logout(): Promise<void> {
  const { loginFile } = await connectionOf(await findConfig());
  const saved = await readLogin(loginFile).catch(() => undefined);
  await rm(loginFile, { force: true });
  if (!saved) return tell('You were not signed in.');
  const { revokeLogin } = await import('../oidc.js');
  await revokeLogin(saved).catch((error) => tell(`warning: the issuer was not told (${messageOf(error)})`));
  tell('Signed out.');
}

export async function whoami(options: Globals): Promise<void> {
  printCaller(options, await (await openContext(options)).client.whoami());
}

export async function token(options: Globals): Promise<void> {
  const current = await (await openContext(options)).token();
  print(options.output, { token: current }, () => console.log(current));
}
