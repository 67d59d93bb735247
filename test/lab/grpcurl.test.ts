import { writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { expect, it } from 'vitest';
import { startAppliance } from '../support/appliance.js';
import { launch } from '../support/cli.js';
import { ECHO_PROTO, grpcEcho } from '../support/grpc-echo.js';
import { fromConda } from '../support/programs.js';
import { testScope } from '../support/scope.js';
import { addServingHost } from '../support/serving-host.js';

it('grpcurl calls a function at zero, unary and streaming, and understands a refusal', async () => {
  const scope = testScope();
  const program = await fromConda('grpcurl');
  const appliance = await startAppliance(scope);
  const { client, address, dir, ca } = appliance;
  await addServingHost(scope, appliance, 'host-a', () => grpcEcho());
  const { status } = await client
    .functions('acme')
    .put('echo', { spec: { image: 'busybox', flavor: 'tiny', port: 50051, protocol: 'grpc' } });
  const { key } = (await client.apiKeys('acme').put('app', { spec: {} })).status;
  writeFileSync(join(dir, 'ca.pem'), ca);
  const grpcurl = (method, data, token = key) =>
    launch(scope, [
      program,
      ...['-cacert', join(dir, 'ca.pem'), '-import-path', dirname(ECHO_PROTO), '-proto', basename(ECHO_PROTO)],
      ...['-H', `authorization: Bearer ${token}`, '-H', `function-id: ${status.id}`, '-d', data],
      ...[`${address}:7443`, `test.Echo/${method}`],
    ]).done;
  const texts = async (...args) => {
    const { code, stdout, stderr } = await grpcurl(...args);
    expect({ code, stderr }).toEqual({ code: 0, stderr: '' });
    return [...stdout.matchAll(/"text": "(.*)"/g)].map(([, text]) => text);
  };

  expect(await texts('Once', '{"text": "hello"}')).toEqual(['hello']);
  expect(await texts('Spell', '{"text": "abc"}')).toEqual(['a', 'b', 'c']);
  expect(await texts('Chat', '{"text": "one"} {"text": "two"}')).toEqual(['ONE', 'TWO']);
  expect((await grpcurl('Once', '{"text": "fail now"}')).stderr).toMatch(/OutOfRange\s+Message: fail now/);
  expect((await grpcurl('Once', '{}', 'wrong')).stderr).toMatch(/Unauthenticated/);
});
