import { createSocket } from 'node:dgram';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { createServer as createTlsServer } from 'node:tls';
import { Registry } from 'prom-client';
import { expect, it } from 'vitest';
import { Syslog } from '../src/gateway/syslog.js';
import { listen } from '../src/runtime/listen.js';
import { signAdminToken } from '../src/runtime/pki.js';
import { startAppliance } from './support/appliance.js';
import { corporateCa, keptLog } from './support/corporate.js';
import { freshAddress, testScope } from './support/scope.js';

const TIME = '2026-01-02T03:04:05.678Z';
const HEAD = `<110>1 ${TIME} weft-a weft - audit - `;

/** A server that takes octet-counted messages. */
async function receive(scope, address, port, tls?) {
  const messages = [];
  const sockets = [];
  const read = (socket) => {
    let rest = Buffer.alloc(0);
    sockets.push(socket.on('error', () => {}));
    socket.on('data', (chunk) => {
      rest = Buffer.concat([rest, chunk]);
      for (let start = rest.indexOf(' ') + 1; start > 0; start = rest.indexOf(' ') + 1) {
        const end = start + Number(rest.subarray(0, start));
        if (!(end <= rest.length)) return;
        messages.push(String(rest.subarray(start, end)));
        rest = rest.subarray(end);
      }
    });
  };
  scope.add(await listen(tls ? createTlsServer(tls, read) : createServer(read), 'syslog', { address, port }));
  return { messages, sockets };
}

function startSyslog(scope, url) {
  const metrics = new Registry();
  const { log, text } = keptLog();
  const syslog = scope.add(new Syslog({ url, hostname: 'weft-a', log, metrics }));
  return {
    syslog,
    text,
    dropped: async () => (await metrics.getSingleMetric('weft_syslog_dropped_total').get()).values[0].value,
  };
}

it("audits reads with the cluster's own token, names the issuer, and sends every line to syslog", async () => {
  const scope = testScope();
  const address = freshAddress();
  const { issue, trustedCaFile } = await corporateCa(scope);
  const { messages } = await receive(scope, address, 6514, await issue([address]));
  const { call, keys, dir, issuer } = await startAppliance(scope, {
    trustedCaFile,
    audit: { syslog: `tls://${address}` },
  });
  const token = await signAdminToken(keys, 'zoë', 600);
  await call('GET', '/flavors');
  await call('GET', '/flavors', { token });
  (await call.watch('/hosts?watch=true', { token })).close();
  const lines = () => readFileSync(join(dir, 'audit.log'), 'utf8').trim().split('\n');
  await expect
    .poll(() => lines().map((line) => JSON.parse(line)))
    .toMatchObject([
      { issuer: issuer.url, operation: 'putProject' },
      { issuer: issuer.url, operation: 'putFlavor' },
      { issuer: 'weft:cluster', subject: 'zoë', operation: 'listFlavors', status: 200 },
      { issuer: 'weft:cluster', operation: 'listHosts', from: '127.0.0.1' },
    ]);
  await expect
    .poll(() => messages)
    .toEqual(lines().map((line) => `<110>1 ${JSON.parse(line).time} weft-a.weft.internal weft - audit - ${line}`));
});

it('sends one datagram for each line, and cuts a line that fits in none', async () => {
  const scope = testScope();
  const address = freshAddress();
  const messages = [];
  const server = createSocket('udp4', (message) => messages.push(String(message)));
  await new Promise((bound) => server.bind(5514, address, bound));
  scope.defer(() => server.close());
  const { syslog } = startSyslog(scope, `udp://${address}:5514`);
  const long = 'x'.repeat(70_000);
  for (const line of ['one', long, 'two']) syslog.send(TIME, line);
  await expect.poll(() => messages).toEqual([`${HEAD}one`, (HEAD + long).slice(0, 65_507), `${HEAD}two`]);
});

it('keeps 10,000 lines while the server is away, counts the rest, and connects again', async () => {
  const scope = testScope();
  const address = freshAddress();
  const { syslog, text, dropped } = startSyslog(scope, `tcp://${address}:5601`);
  for (let n = 0; n < 10_007; n++) syslog.send(TIME, String(n));
  await expect.poll(text).toContain('ECONNREFUSED');
  expect(await dropped()).toBe(7);
  const { messages, sockets } = await receive(scope, address, 5601);
  await expect.poll(() => messages.length).toBe(10_000);
  expect(messages).toEqual(Array.from({ length: 10_000 }, (_, n) => HEAD + n));

  await new Promise((closed) => sockets[0].end().on('close', closed));
  syslog.send(TIME, 'later');
  await expect.poll(() => messages.at(-1)).toBe(`${HEAD}later`);
});

it('sends nothing to a TLS server that it does not trust', async () => {
  const scope = testScope();
  const address = freshAddress();
  const { messages } = await receive(scope, address, 6514, await (await corporateCa(scope)).issue([address]));
  const { syslog, text } = startSyslog(scope, `tls://${address}`);
  syslog.send(TIME, 'private');
  await expect.poll(text).toMatch(/certificate.*cannot send to syslog/);
  expect(messages).toEqual([]);
});
