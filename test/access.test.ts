import { gzipSync } from 'node:zlib';
import { beforeAll, describe, expect, it } from 'vitest';
import { allOperations } from '../src/gateway/operations.js';
import { createKey, publicKeyOf } from '../src/runtime/certificates.js';
import { startAppliance } from './support/appliance.js';
import { archiveOf, layer } from './support/oci.js';
import { suiteScope } from './support/scope.js';
import { addHost } from './support/scripted-host.js';

const callers = {
  anonymous: undefined,
  forged: undefined,
  stranger: [],
  otherViewer: ['weft:project:other:viewer'],
  otherMember: ['weft:project:other:member'],
  otherAdmin: ['weft:project:other:admin'],
  viewer: ['weft:project:acme:viewer'],
  member: ['weft:project:acme:member'],
  admin: ['weft:project:acme:admin'],
  listedViewer: [],
  listedMember: ['CN=ML Team'],
  otherMemberKey: [],
  viewerKey: [],
  memberKey: [],
  clusterAdmin: ['weft:admin'],
};

// What each sort of caller gets: no token or a bad one; no role in acme; viewer; member; admin of acme; cluster admin.
const ok = 'ok';
const everyone = [ok, ok, ok, ok, ok, ok];
const signedIn = [401, ok, ok, ok, ok, ok];
const viewers = [401, 404, ok, ok, ok, ok];
const members = [401, 404, 403, ok, ok, ok];
const admins = [401, 404, 403, 403, ok, ok];
const clusterAdmins = [401, 403, 403, 403, 403, ok];

const table = {
  getHealth: everyone,
  getReadiness: everyone,
  getWellKnown: everyone,
  getOpenApi: everyone,
  getCluster: signedIn,
  getCaller: signedIn,
  listProjects: signedIn,
  getProject: viewers,
  putProject: admins,
  // acme is in use, so being allowed shows as 409.
  deleteProject: [401, 404, 403, 403, 403, 409],
  listUsers: clusterAdmins,
  getUser: clusterAdmins,
  putUser: clusterAdmins,
  deleteUser: clusterAdmins,
  listFlavors: signedIn,
  getFlavor: signedIn,
  putFlavor: clusterAdmins,
  deleteFlavor: clusterAdmins,
  listHosts: clusterAdmins,
  getHost: clusterAdmins,
  putHost: clusterAdmins,
  deleteHost: clusterAdmins,
  cordonHost: clusterAdmins,
  uncordonHost: clusterAdmins,
  drainHost: clusterAdmins,
  getHostDrain: clusterAdmins,
  listHolds: clusterAdmins,
  getHold: clusterAdmins,
  putHold: clusterAdmins,
  deleteHold: clusterAdmins,
  listPowerBudgets: clusterAdmins,
  getPowerBudget: clusterAdmins,
  putPowerBudget: clusterAdmins,
  deletePowerBudget: clusterAdmins,
  // The host has never reported, or the request is not whole, so being allowed shows as another refusal.
  getHostLogs: [401, 403, 403, 403, 403, 502],
  listHostCache: [401, 403, 403, 403, 403, 502],
  getHostUpgrade: [401, 403, 403, 403, 403, 502],
  evictFromHostCache: [401, 403, 403, 403, 403, 422],
  testHostNetwork: [401, 403, 403, 403, 403, 422],
  storeHostPackage: [401, 403, 403, 403, 403, 422],
  upgradeHost: [401, 403, 403, 403, 403, 422],
  listHostStrays: clusterAdmins,
  // There is no stray, and these two get no backup, so being allowed shows as another refusal.
  discardHostStray: [401, 403, 403, 403, 403, 404],
  checkRestore: [401, 403, 403, 403, 403, 422],
  restoreBackup: [401, 403, 403, 403, 403, 422],
  getBackup: clusterAdmins,
  createHostJoinToken: clusterAdmins,
  joinHost: [401, 401, 401, 401, 401, 401],
  renewHostCertificate: [401, 401, 401, 401, 401, 401],
  listMicroVMs: viewers,
  getMicroVM: viewers,
  putMicroVM: members,
  deleteMicroVM: members,
  startMicroVM: members,
  stopMicroVM: members,
  restartMicroVM: members,
  getMicroVMLogs: viewers,
  // The microVM is not running, so being allowed shows as 409.
  execInMicroVM: [401, 404, 403, 409, 409, 409],
  connectToMicroVM: [401, 404, 403, 409, 409, 409],
  importImage: members,
  uploadChart: members,
  listRegistries: signedIn,
  getRegistry: signedIn,
  putRegistry: clusterAdmins,
  deleteRegistry: clusterAdmins,
  listImages: viewers,
  getImage: viewers,
  putImage: members,
  deleteImage: members,
  listSecrets: viewers,
  getSecret: viewers,
  putSecret: members,
  deleteSecret: members,
  listVolumes: viewers,
  getVolume: viewers,
  putVolume: members,
  deleteVolume: members,
  listRules: viewers,
  getRule: viewers,
  putRule: members,
  deleteRule: members,
  listApiKeys: admins,
  getApiKey: admins,
  putApiKey: admins,
  deleteApiKey: admins,
  listFunctions: viewers,
  getFunction: viewers,
  putFunction: members,
  deleteFunction: members,
  rollBackFunction: members,
  getFunctionLogs: viewers,
  listTasks: viewers,
  getTask: viewers,
  putTask: members,
  deleteTask: members,
  cancelTask: members,
  getTaskLogs: viewers,
  // The task has not run, so being allowed shows as 409.
  getTaskResults: [401, 404, 409, 409, 409, 409],
  listModels: viewers,
  getModel: viewers,
  putModel: members,
  deleteModel: members,
  getModelLogs: viewers,
  listPeers: clusterAdmins,
  getPeer: clusterAdmins,
  putPeer: clusterAdmins,
  deletePeer: clusterAdmins,
  getProjectUsage: viewers,
  getUsage: clusterAdmins,
  getFunctionActivity: viewers,
  getModelActivity: viewers,
  listProjectEvents: viewers,
  listEvents: clusterAdmins,
  getProjectAudit: admins,
  getAudit: clusterAdmins,
  getOccupancy: clusterAdmins,
  listHostMicroVMs: clusterAdmins,
  apply: members,
  plan: members,
  getCapacity: viewers,
  listLocks: viewers,
  acquireLock: members,
  renewLock: members,
  releaseLock: members,
};

function sortOf(caller) {
  if (callers[caller] === undefined) return 0;
  if (/^(stranger|other)/.test(caller)) return 1;
  return 2 + [/viewer/i, /member/i, /^admin/, /^cluster/].findIndex((pattern) => pattern.test(caller));
}

const bodies = {
  Project: {
    spec: {
      members: [
        { user: 'listedviewer', role: 'viewer' },
        { group: 'CN=ML Team', role: 'member' },
      ],
    },
  },
  User: { spec: {} },
  Flavor: { spec: { vcpu: 1, ram: '1Gi' } },
  Host: { spec: { az: 'a' } },
  Hold: { spec: { host: 'host-a', reason: 'a test' } },
  PowerBudget: { spec: { az: 'a', watts: 1000 } },
  Rule: { spec: { host: 'different' } },
  Registry: { spec: { host: 'registry.example.com' } },
  Image: { spec: {} },
  Secret: { spec: { data: { key: 'value' } } },
  Volume: { spec: { size: '1Gi' } },
  MicroVM: { spec: { image: 'busybox', flavor: 'tiny' } },
  ApiKey: { spec: {} },
  Function: { spec: { image: 'busybox', flavor: 'tiny', port: 80 } },
  Task: { spec: { image: 'busybox', flavor: 'tiny' } },
  Model: { spec: { profiles: [{ engine: 'openai', image: 'busybox', flavor: 'tiny' }] } },
  Peer: { spec: { servers: ['https://peer.invalid'], keyFile: 'absent.key' } },
};

describe('every route, as every role', () => {
  const scope = suiteScope();
  const tokens = {};
  const raw = archiveOf(scope, { layers: [layer([{ name: 'file' }])] });
  let appliance;

  beforeAll(async () => {
    appliance = await startAppliance(scope);
    const { client, issuer } = appliance;
    await client.projects.put('other', { spec: {} });
    await client.projects.put('acme', bodies.Project);
    // Cordoned, so that microVMs stay Pending and can be deleted at once.
    await addHost(scope, appliance, 'host-a');
    await client.hosts.put('host-a', { spec: { az: 'a', cordoned: true } });
    await client.microvms('acme').put('keeper', bodies.MicroVM);
    for (const [caller, groups] of Object.entries(callers))
      tokens[caller] = groups ? await issuer.sign({ sub: caller.toLowerCase(), groups }) : null;
    const keys = { otherMemberKey: ['other', 'member'], viewerKey: ['acme', 'viewer'], memberKey: ['acme', 'member'] };
    for (const [caller, [project, role]] of Object.entries(keys))
      tokens[caller] = (await client.apiKeys(project).create(role, { spec: { role } })).status.key;
    tokens.forged = `${tokens.clusterAdmin.slice(0, -8)}AAAAAAAA`;
  });

  it('has a row for each route', () => {
    expect(
      allOperations()
        .map(({ id }) => id)
        .sort(),
    ).toEqual(Object.keys(table).sort());
  });

  it.each(allOperations())('$id', async ({ id, tag, method, path }) => {
    const got = {};
    let body = { put: bodies[tag], post: id === 'joinHost' ? { publicKey: publicKeyOf(createKey()) } : undefined }[
      method
    ];
    if (tag === 'Manifest')
      body = { records: [{ kind: 'MicroVM', project: 'acme', name: 'listed', ...bodies.MicroVM }] };
    if (id === 'discardHostStray') body = { id: '0'.repeat(20) };
    if (id === 'rollBackFunction') body = { to: 1 };
    for (const caller of Object.keys(callers)) {
      const url = path
        .replace('{project}', 'acme')
        .replace('{name}', { Project: 'acme', Lock: `${id}-${caller}`.toLowerCase() }[tag] ?? 'thing');
      const record = /^.*\/thing/.exec(url)?.[0];
      if (tag === 'Image') await appliance.call('PUT', `${record}/archive`, { raw });
      if (record && bodies[tag])
        expect((await appliance.call('PUT', record, { body: bodies[tag] })).status).toBeLessThan(300);
      if (/renew|release/.test(id))
        body = { lease: (await appliance.call('POST', url.replace(/\w+$/, 'acquire'))).body.lease };
      const { status } = await appliance.call(
        method.toUpperCase(),
        url + (id === 'connectToMicroVM' ? '?port=80' : ''),
        {
          token: tokens[caller],
          ...(id === 'importImage' ? { raw } : id === 'uploadChart' ? { raw: gzipSync(raw) } : { body }),
        },
      );
      got[caller] = status < 300 ? ok : status;
    }
    expect(got).toEqual(Object.fromEntries(Object.keys(callers).map((caller) => [caller, table[id][sortOf(caller)]])));
  });

  it('lets a key that may only invoke do nothing here but ask who it is', async () => {
    const token = (await appliance.client.apiKeys('acme').create('invoker')).status.key;
    const notRefused = [];
    for (const { id, method, path, access } of allOperations()) {
      const url = path.replace(/\{\w+\}/g, 'acme');
      const { status } = await appliance.call(method.toUpperCase(), url, { token });
      if (access !== 'public' && status !== 401 && status !== 403) notRefused.push(id);
    }
    expect(notRefused).toEqual(['getCaller']);
  });

  it('answers for a project without a grant as for one that does not exist', async () => {
    const ask = async (name) =>
      (await appliance.call('GET', `/projects/${name}/microvms`, { token: tokens.viewer })).text.replace(name, 'NAME');
    expect(await ask('other')).toBe(await ask('absent'));
  });

  it('lists only the projects that the caller has a role in', async () => {
    const { body } = await appliance.call('GET', '/projects', { token: tokens.listedMember });
    expect(body.items.map(({ name }) => name)).toEqual(['acme']);
  });

  it('does not let a subject pass for the name or the email address of another user', async () => {
    const { call, client, issuer } = appliance;
    const whoami = async (claims) => (await call('GET', '/whoami', { token: await issuer.sign(claims) })).body;
    const { user } = await whoami({ sub: 'Ana|123' });
    await client.projects.put('guarded', {
      spec: {
        members: [
          { user, role: 'admin' },
          { user: 'ana@example.com', role: 'admin' },
        ],
      },
    });
    expect((await whoami({ sub: 'Ana|123' })).projects).toEqual({ guarded: 'admin' });
    for (const sub of [user, 'ana@example.com']) expect((await whoami({ sub })).projects).toEqual({});
  });

  it("does not let a project's group create that project", async () => {
    const token = await appliance.issuer.sign({ groups: ['weft:project:new:admin'] });
    expect((await appliance.call('PUT', '/projects/new', { token, body: { spec: {} } })).status).toBe(404);
  });
});
