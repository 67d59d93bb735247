import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { suppliesMethod } from '../src/rpc/contract.js';
import { dialRpc } from '../src/rpc/transport.js';
import { addHost, withOneHost } from './support/scripted-host.js';

const VALUE = 'correct-horse-battery';
const USE = { secrets: [{ name: 'db', key: 'password', env: 'PASSWORD' }] };

function askSupplies({ address, config, ca }, credential, instance) {
  const rpc = dialRpc({ address, port: config.ports.node }, { ca, ...credential }, { name: 'weft-a.weft.internal' });
  const { path, requestSerialize, responseDeserialize } = suppliesMethod;
  return new Promise((resolve) =>
    rpc.makeUnaryRequest(path, requestSerialize, responseDeserialize, { instance }, (error, answer) =>
      resolve(answer?.secrets ?? error.details),
    ),
  ).finally(() => rpc.close());
}

describe('a secret', () => {
  it("is in no answer, event, desired state or file of the appliance's", async () => {
    const { client, call, put, host, dir, reaches } = await withOneHost();
    const record = (password) => ({ kind: 'Secret', project: 'acme', name: 'db', spec: { data: { password } } });
    const seen = [
      await client.apply([record(`${VALUE}-1`)]),
      await client.apply([record(VALUE)]),
      await client.apply([record(VALUE)]),
    ];
    expect(seen.map(({ results }) => results[0].action)).toEqual(['created', 'changed', 'unchanged']);
    await put('web', USE);
    await reaches('web', 'Running');
    const secret = await client.secrets('acme').get('db');
    expect(secret).toMatchObject({ spec: {}, generation: 2, status: { keys: ['password'] } });
    expect((await client.apply([secret])).results[0].action).toBe('unchanged');
    for (const path of ['secrets', 'microvms']) seen.push((await call('GET', `/projects/acme/${path}`)).text);
    seen.push(
      (await call('PUT', '/projects/acme/secrets/db', { body: { spec: { data: { 'bad key': VALUE } } } })).text,
    );
    expect(JSON.stringify([seen, host.assignments])).not.toContain(VALUE);
    const files = readdirSync(dir, { recursive: true }).filter((file) => statSync(join(dir, file)).isFile());
    const holding = (text) => files.filter((file) => readFileSync(join(dir, file)).includes(text));
    expect(holding('secrets/acme/db')).not.toEqual([]);
    expect(holding(VALUE)).toEqual([]);
  });

  it('goes only to the host of the instance that uses it', async () => {
    const { scope, appliance, client, put, host } = await withOneHost();
    await client.secrets('acme').put('db', { spec: { data: { password: VALUE, other: 'unused' } } });
    const { instance } = (await put('web', USE)).status;
    const bystander = await addHost(scope, appliance, 'host-b');
    expect(await askSupplies(appliance, host.credential, instance)).toEqual([VALUE]);
    expect(await askSupplies(appliance, bystander.credential, instance)).toContain('no such instance');
    await client.secrets('acme').put('db', { spec: { data: { other: 'unused' } } });
    expect(await askSupplies(appliance, host.credential, instance)).toBe('secret db no longer has the key password');
  });

  it("must exist in the microVM's own project, with the key, and stays while it is named", async () => {
    const { client, put } = await withOneHost();
    await client.projects.put('other', { spec: {} });
    await client.secrets('other').put('db', { spec: { data: { password: VALUE } } });
    await expect(put('web', USE)).rejects.toThrow('spec.secrets[0]: there is no secret "db" in project acme');
    await expect(client.secrets('acme').put('db', { spec: {} })).rejects.toThrow('spec.data: is required');
    await client.secrets('acme').put('db', { spec: { data: { user: 'ana' } } });
    await expect(put('web', USE)).rejects.toThrow('has no key "password"; its keys are: user');
    await client.secrets('acme').put('db', { spec: { data: { password: VALUE } } });
    await put('web', USE);
    await expect(client.secrets('acme').delete('db')).rejects.toThrow('in use by microvm acme/web');
    await expect(client.projects.delete('other')).rejects.toThrow('in use by secret other/db');
  });
});
