import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import Provider, { type Adapter, type Configuration, interactionPolicy } from 'oidc-provider';
import { z } from 'zod';
import { applianceName, DEFAULT_ZONE, hostPort } from '../resources/addressing.js';
import { defaultPorts } from '../resources/config.js';
import { messageOf } from '../resources/errors.js';
import { listen } from '../runtime/listen.js';
import { sha256 } from '../runtime/secrets.js';
import type { Running } from '../runtime/teardown.js';
import { issuerKey } from './issuer-key.js';
import { codeConfirmPage, codeEntryPage, messagePage, signInPage } from './issuer-pages.js';
import { openIssuerStore } from './issuer-store.js';
import { DEV_ISSUER_PORT, type DevSettings, dcsOf, devPaths, issuerOf } from './layout.js';

const SCOPES = 'openid profile email groups offline_access';
const RESOURCE = 'urn:weft:api';
const HOUR = 3600;
const SIGN_IN_SECONDS = 30 * 24 * HOUR;
const MOST_FORM_BYTES = 64 * 1024;

function configure(
  key: Awaited<ReturnType<typeof issuerKey>>,
  adapter: (model: string) => Adapter,
  consoles: readonly string[],
): Configuration {
  const groupsOf = async (name: string): Promise<string[]> =>
    z
      .array(z.string())
      .catch([])
      .parse((await adapter('Account').find(name))?.groups);
  // Every sign-in asks who you are, so that one browser can try several users.
  const policy = interactionPolicy.base();
  policy.get('login')?.checks.add(new interactionPolicy.Check('always', 'sign in', ({ oidc }) => !oidc.result?.login));
  return {
    adapter,
    jwks: { keys: [key] },
    cookies: { keys: [sha256(JSON.stringify(key))] },
    clients: [
      {
        client_id: 'weft',
        token_endpoint_auth_method: 'none',
        grant_types: ['urn:ietf:params:oauth:grant-type:device_code', 'authorization_code', 'refresh_token'],
        response_types: ['code'],
        redirect_uris: consoles.map((origin) => `${origin}/`),
      },
    ],
    scopes: SCOPES.split(' '),
    claims: { openid: ['sub'], groups: ['groups'] },
    conformIdTokenClaims: false,
    findAccount: (_, sub) => ({ accountId: sub, claims: async () => ({ sub, groups: await groupsOf(sub) }) }),
    extraTokenClaims: async (_, token) => ({ groups: 'accountId' in token ? await groupsOf(token.accountId) : [] }),
    interactions: { policy, url: (_, { uid }) => `/sign-in/${uid}` },
    clientBasedCORS: (_, origin) => consoles.includes(origin),
    // As dex does, without asking for consent to offline_access.
    issueRefreshToken: () => true,
    expiresWithSession: () => false,
    ttl: {
      AccessToken: HOUR,
      IdToken: HOUR,
      AuthorizationCode: 60,
      DeviceCode: 600,
      Interaction: 600,
      Session: 600,
      Grant: SIGN_IN_SECONDS,
      RefreshToken: SIGN_IN_SECONDS,
    },
    renderError: (context, { error, error_description }) => {
      context.type = 'html';
      context.body = messagePage('Cannot sign in', error_description ?? error);
    },
    features: {
      devInteractions: { enabled: false },
      revocation: { enabled: true },
      deviceFlow: {
        enabled: true,
        userCodeInputSource: (context, form, _out, error) => {
          context.body = codeEntryPage(form, error !== undefined);
        },
        userCodeConfirmSource: (context, form, _client, _device, code) => {
          context.body = codeConfirmPage(form, code);
        },
        successSource: (context) => {
          context.body = messagePage('Signed in', 'You can close this page and go back to the terminal.');
        },
      },
      // This makes access tokens JWTs with the audience "weft", as dex's are.
      resourceIndicators: {
        enabled: true,
        defaultResource: () => RESOURCE,
        useGrantedResource: () => true,
        getResourceServerInfo: () => ({ scope: SCOPES, audience: 'weft', accessTokenFormat: 'jwt' }),
      },
    },
  };
}

async function signIn(
  provider: Provider,
  accounts: Adapter,
  request: IncomingMessage,
  response: ServerResponse,
): Promise<void> {
  const interaction = await provider.interactionDetails(request, response);
  const small = Number(request.headers['content-length']) <= MOST_FORM_BYTES;
  const form = new URLSearchParams(request.method === 'POST' && small ? await text(request) : '');
  const accountId = form.get('login')?.trim();
  // The CLI is an admin without signing in, so the console begins as one too.
  const groups = interaction.params.redirect_uri ? 'weft:admin' : 'weft:project:default:admin';
  if (!accountId)
    return void response
      .writeHead(200, { 'content-type': 'text/html; charset=utf-8' })
      .end(signInPage(`/sign-in/${interaction.uid}`, groups));
  await accounts.upsert(accountId, { groups: form.get('groups')?.split(/\s+/).filter(Boolean) ?? [] }, SIGN_IN_SECONDS);
  const grant = new provider.Grant({ accountId, clientId: 'weft' });
  grant.addOIDCScope(SCOPES);
  grant.addResourceScope(RESOURCE, SCOPES);
  await provider.interactionFinished(request, response, {
    login: { accountId },
    consent: { grantId: await grant.save() },
  });
}

/** A real OIDC issuer with the device flow and the code flow, for dev mode. It believes whatever name and groups are typed in. */
export async function startIssuer(dir: string, settings: DevSettings): Promise<Running> {
  const adapter = await openIssuerStore(join(devPaths(dir).issuer, 'store.json'));
  const hosts = dcsOf(dir, settings).flatMap(({ name, address }) => [address, applianceName(name, DEFAULT_ZONE)]);
  const consoles = [...hosts, `api.${DEFAULT_ZONE}`].map((each) => `https://${hostPort(each, defaultPorts.gateway)}`);
  const provider = new Provider(issuerOf(settings), configure(await issuerKey(dir), adapter, consoles));
  const callback = provider.callback();
  const { host } = new URL(issuerOf(settings));
  const server = createServer((request, response) => {
    const fail = (status: number, message: string): void =>
      void response
        .writeHead(status, { 'content-type': 'text/html; charset=utf-8' })
        .end(messagePage('Cannot sign in', message));
    // Otherwise a web page could point a name of its own at loopback, and sign itself in.
    if (request.headers.host !== host) fail(421, `Use ${issuerOf(settings)}`);
    else if (!request.url?.startsWith('/sign-in/')) void callback(request, response);
    else
      signIn(provider, adapter('Account'), request, response).catch((error) =>
        fail(400, `Start again, in the console or with "weft login" (${messageOf(error)})`),
      );
  });
  return listen(server, 'the dev issuer', { address: settings.address, port: DEV_ISSUER_PORT });
}
