// The console in Chromium, against `weft dev --dcs 3`. WEFT_TEST_SHOTS=DIR keeps screenshots.

import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, beforeAll, expect, it } from 'vitest';
import { packChart } from '../../src/cli/chart-folder.js';
import { packageFile } from '../../src/runtime/files.js';
import { startBrowser } from '../support/browser.js';
import { HELLO, launch, newUser, startDev } from '../support/cli.js';
import { httpClient } from '../support/http.js';
import { startProvider } from '../support/provider.js';
import { suiteScope } from '../support/scope.js';
import { addHost } from '../support/scripted-host.js';

const MARKUP = '<img src=x onerror=alert(1)><b>bold</b>';
const scope = suiteScope();
const troubles = [];
let user;
let dev;
let browser;
let url;
let page;

async function signIn(name, groups, { at = '', ...options } = {}) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, ...options });
  context.setDefaultTimeout(90_000);
  const tab = await context.newPage();
  tab.on('pageerror', (error) => troubles.push(error.stack));
  tab.on('console', (line) => /Content Security Policy|Trusted/i.test(line.text()) && troubles.push(line.text()));
  tab.on('request', (request) => /^https?:\/\/127\./.test(request.url()) || troubles.push(request.url()));
  await tab.goto(url + at);
  await press('Sign in', tab);
  await tab.getByLabel('Name').fill(name);
  await tab.getByLabel('Groups').fill(groups);
  await press('Sign in', tab);
  await tab.getByRole('banner').getByText(name, { exact: true }).waitFor();
  return tab;
}

const press = (name, within = page) => within.getByRole('button', { name, exact: true }).click();
const follow = (name, within = page) => within.getByRole('link', { name, exact: true }).first().click();
const region = (name, within = page) => within.getByRole('region', { name, exact: true }).last();
const shows = (locator, text) => expect.poll(() => locator.innerText(), { timeout: 120_000 }).toMatch(text);
const dialog = () => page.getByRole('dialog');
const dc = (name) => page.locator(`[aria-label^="DC ${name}:"]`).getAttribute('aria-label');

async function fill(values) {
  for (const [label, text] of Object.entries(values)) await dialog().getByLabel(label, { exact: true }).fill(text);
}

async function confirm(action, subject) {
  await press(`${action} ${subject}`);
  await press(action, dialog());
}

async function shoot(name, tab = page) {
  const folder = process.env.WEFT_TEST_SHOTS;
  if (folder) await tab.screenshot({ path: join(folder, `${name}.png`), fullPage: true });
}

beforeAll(async () => {
  user = newUser(scope);
  dev = await startDev(scope, user, { args: ['--dcs', '3'] });
  const { stdout, stderr } = await user.weft('console', '--no-open');
  url = stdout.trim();
  const [advice] = /mkdir .*certutil.*/.exec(stderr);
  expect(await launch(scope, ['sh', '-c', advice], { env: user.env }).done).toMatchObject({ code: 0, stderr: '' });
  browser = await startBrowser(scope, user.home);
  page = await signIn('ada', 'weft:admin');
}, 400_000);

afterEach(() => expect(troubles.splice(0)).toEqual([]));

it('shows the DCs, their leader and the SRV answer', async () => {
  await shows(region('Data centres'), /3 of 3 healthy/);
  expect(await dc((await dev.client.cluster()).leader)).toMatch(/healthy, leader, .*, in DNS/);
  await shows(region('SRV records'), /(SRV 0 33 7443 weft-[abc]\.weft\.internal\.\s*){3}/);
});

it("runs a microVM, with the server's errors in place, and shows its log as text", async () => {
  await follow('Workloads');
  await shows(page.getByRole('main'), /default has no microVMs/);
  await shoot('empty');
  await press('New microVM');
  await dialog().getByLabel('Flavor').selectOption('tiny');
  await fill({ Name: 'web', Image: 'busybox', Ports: '70000', Command: `sh -c 'echo "${MARKUP}"; sleep 9999'` });
  await dialog().evaluate((box) =>
    new MutationObserver(() => {
      if (box.querySelector('[aria-invalid=true]')) window.focusedWithError ??= document.activeElement.name;
    }).observe(box, { attributes: true, subtree: true }),
  );
  await press('Create');
  await shows(dialog().locator('.field:has([aria-invalid=true])'), /^Ports.*65535/s);
  expect(await page.evaluate('focusedWithError')).toBe('spec.ports');
  await shoot('create');
  await page.keyboard.press('Control+A');
  await page.keyboard.type('80\n');

  await shows(page.locator('.facts'), /Running/);
  await shows(region('Log'), MARKUP);
  await shows(region('Recent events'), /Running.*Created.*ada/s);
  await shoot('microvm');
  await confirm('Stop', 'microVM web');
  await shows(page.locator('.facts'), /Stopped/);
  await confirm('Start', 'microVM web');
  await shows(page.locator('.facts'), /Running/);
});

it('tries a function and chats with a model, and charts both', async () => {
  const spec = { image: 'busybox', flavor: 'tiny', port: 80, command: HELLO };
  await dev.client.functions('default').put('hello', { spec });
  await page.goto(`${url}#/workloads/default/functions/hello`);
  await press('Send');
  await shows(region('Try it'), /Status 200.*hello/s);
  await shows(region('Activity'), /ready 1.*all 1/s);
  await shoot('function');

  const external = { url: `${(await startProvider(scope)).origin}/v1`, model: 'big-2' };
  await page.goto(`${url}#/workloads/default/models`);
  await press('New model');
  await dialog().getByLabel('Flavor').selectOption('tiny');
  await fill({ Name: 'big', Image: 'busybox', Weights: 'https://weights.example/big.gguf' });
  await press('Create');
  await shows(dialog().locator('.field:has([aria-invalid=true])'), /^SHA-256.*required/s);
  await fill({ Image: '', Weights: '', 'Other fields of the spec': JSON.stringify({ external }) });
  await press('Create');
  await page.getByLabel('Message').fill(MARKUP);
  await page.keyboard.press('Enter');
  await shows(page.getByRole('log'), /onerror.*I am big-2/s);
  await shows(region('Activity'), /all 1.*completion [1-9]/s);
  await shoot('model');
});

it("runs a task, and offers a member no change to an admin's model", async () => {
  const tab = await signIn('mel', 'weft:project:default:member', { at: '#/workloads/default/models/big' });
  await tab.getByLabel('Message').waitFor();
  expect(await tab.getByRole('button', { name: /^Delete/ }).count()).toBe(0);
  await tab.context().close();

  await page.goto(`${url}#/workloads/default/tasks`);
  await press('New task');
  await dialog().getByLabel('Flavor').selectOption('tiny');
  await fill({ Name: 'count', Command: 'echo counted' });
  await press('Create');
  await shows(dialog().locator('.field:has([aria-invalid=true])'), /^Image.*required/s);
  await fill({ Image: 'busybox' });
  await press('Create');
  await shows(page.locator('.facts'), /Completed/);
  await shows(region('Log'), 'counted');
});

it('makes a function of a chart, which takes its sizes from no flavor', async () => {
  const chart = await dev.client.uploadChart('default', await packChart(packageFile('examples/charts/shop')));
  await page.goto(`${url}#/workloads/default/functions`);
  await press('New function');
  await fill({ Name: 'shop', Port: '80', 'Other fields of the spec': `chart: ${chart}\nservice: front` });
  await press('Create');
  await shows(page.locator('.facts'), /Idle/);
  expect((await dev.client.functions('default').get('shop')).spec).not.toHaveProperty('flavor');
});

it('maps GPUs and MIG slices with their holders, and gives the reason for what waits', async () => {
  const { client, ca, token, ready } = dev;
  const { leader } = await client.cluster();
  const { address, gateway } = ready.dcs.find(({ name }) => name === leader);
  const config = { ports: { node: 7444 }, zone: 'weft.internal' };
  const appliance = { client, ca, address, config, dc: leader, call: httpClient(scope, gateway, ca, token) };
  const cards = [1, 2].map((n) => ({ type: 'h200', address: `0000:0${n}:00.0`, numaNode: 0 }));
  const slices = [4, 5].map((n) => ({
    type: 'h200-1g',
    address: `0000:03:00.${n}`,
    card: '0000:03:00.0',
    numaNode: 0,
  }));
  const host = await addHost(
    scope,
    appliance,
    'gpu-a1',
    { gpus: [...cards, ...slices] },
    { spec: { az: 'a', rack: 'r1' } },
  );
  await client.projects.put('acme', { spec: { quota: { vcpu: 16 } } });
  await client.flavors.put('pair', { spec: { vcpu: 4, ram: '8Gi', gpu: 2, gpuType: 'h200' } });
  for (const name of ['train', 'waits'])
    await client.microvms('acme').put(name, { spec: { image: 'busybox', flavor: 'pair' } });

  await follow('Capacity');
  await shows(region('Quota and use'), /acme.* of 16/s);
  await page.getByTitle('h200 0000:01:00.0: held by acme/train').waitFor();
  await page.getByTitle('h200-1g 0000:03:00.4: free').waitFor();
  await shoot('capacity');
  await page.getByRole('searchbox').focus();
  for (const key of ['Tab', 'ArrowDown', 'Enter']) await page.keyboard.press(key);
  await shows(dialog(), /Host gpu-a1.*acme\/train/s);
  await shoot('host');
  await page.keyboard.press('Escape');
  await page.waitForURL(/#\/capacity$/);
  await page.goto(`${url}#/workloads/acme`);
  await shows(page.getByRole('row', { name: /^waits/ }), /Pending.*h200/s);
  await shoot('pending');

  for (const name of ['waits', 'train']) {
    await follow(name, page.getByRole('table', { name: 'MicroVMs' }));
    await confirm('Delete', `microVM ${name}`);
  }
  await shows(page.getByRole('main'), /acme has no microVMs/);
  host.stop();
  await client.hosts.delete('gpu-a1');
});

it('adds a member, and makes a key that works until it is revoked', async () => {
  await page.goto(`${url}#/access/default`);
  await press('Add a member');
  await fill({ Name: MARKUP });
  await press('Add');
  await shows(region('Members'), MARKUP);
  await press('New API key');
  await fill({ Name: 'bot' });
  await press('Create');
  const key = await region('The key').innerText();
  await press('Done');
  const call = httpClient(scope, new URL(url).origin, dev.ca, key);
  await expect.poll(async () => (await call('GET', '/whoami')).status).toBe(200);
  await press('Refresh');
  await shows(region('Audit log'), /ada\s+putApiKey/);
  await shoot('access');
  await confirm('Revoke', 'API key bot');
  await expect.poll(async () => (await call('GET', '/whoami')).status).toBe(401);
});

it('has a reference of the API', async () => {
  await follow('API');
  await page.getByRole('searchbox').fill('putFlavor');
  await page.getByText('/api/v1/flavors/{name}').click();
  await page.getByText('spec', { exact: true }).click();
  await shows(region('Flavor'), /If-Match.*gpuType/is);
  await shoot('reference');
});

it('shows a viewer only what is theirs, with nothing to change it, in the theme of their choice', async () => {
  const tab = await signIn('vic', 'weft:project:default:viewer', {
    at: '#/workloads/default/microvms/web',
    colorScheme: 'dark',
  });
  const main = tab.getByRole('main');
  const buttons = () => main.getByRole('button', { name: /^(?!Next|Previous)/ }).allInnerTexts();
  await shows(region('Log', tab), MARKUP);
  expect(await buttons()).toEqual([]);
  await shoot('viewer', tab);
  for (const [section, text] of Object.entries({
    Capacity: /default.*for cluster admins/s,
    Workloads: /web\s+Running/,
    Access: /Your role: viewer.*onerror/s,
  })) {
    await follow(section, tab);
    await shows(main, text);
    expect(await main.innerText()).not.toContain('acme');
    expect(await buttons()).toEqual([]);
  }
  await tab.goto(`${url}#/workloads/acme`);
  await shows(main.getByRole('alert').first(), /acme/);

  const background = () => tab.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const dark = await background();
  await tab.getByLabel('Theme').selectOption('Light');
  await tab.reload();
  await tab.getByLabel('Theme').waitFor();
  expect(await background()).not.toBe(dark);
  await press('Sign out', tab);
  await tab.reload();
  await shows(main, /Sign in to Weft/);
  await shoot('sign-in', tab);
  await tab.context().close();
});

it("follows a request id from one DC's gateway to the leader's log, and finds it from the third", async () => {
  const { leader } = await dev.client.cluster();
  const [first, third] = dev.ready.dcs
    .filter(({ name }) => name !== leader)
    .map(({ name, gateway }) => ({ name, call: httpClient(scope, gateway, dev.ca, dev.token) }));
  const requestId = randomUUID();
  await first.call('PUT', '/projects/traced', { body: { spec: {} }, headers: { 'weft-request-id': requestId } });
  await expect.poll(() => readFileSync(join(dev.dir, leader, 'agent.log'), 'utf8')).toContain(requestId);
  const items = async (path) => (await third.call('GET', path)).body.items;
  await expect.poll(() => items('/events?name=traced')).toMatchObject([{ requestId }]);
  expect(await items(`/audit?requestId=${requestId}`)).toMatchObject([{ dc: first.name, operation: 'putProject' }]);
});

it('goes on with a log when its gateway falls silent', async () => {
  await page.goto(`${url}#/workloads/default/microvms/web`);
  // One slow answer earlier would have sent the page to another gateway for good.
  await page.reload();
  await shows(region('Log'), MARKUP);
  const pid = dev.pid('agent', dev.ready.dcs.find(({ gateway }) => url.startsWith(gateway)).name);
  const elsewhere = page.waitForResponse(
    (answer) => answer.ok() && /\/logs\?/.test(answer.url()) && !answer.url().startsWith(url),
  );
  process.kill(pid, 'SIGSTOP');
  await elsewhere.finally(() => process.kill(pid, 'SIGCONT'));
  await expect.poll(async () => (await dev.client.cluster()).members.every(({ healthy }) => healthy)).toBe(true);
  await page.reload();
});

it('goes on through another gateway when its own DC is killed, and says that it is stale after a second', async () => {
  const isOwn = ({ gateway }) => url.startsWith(gateway);
  const [own, second] = [dev.ready.dcs.find(isOwn).name, dev.ready.dcs.find((each) => !isOwn(each)).name];
  await follow('Overview');
  await shows(region('Data centres'), /3 of 3 healthy/);
  await shoot('overview');
  await user.weft('dev', 'kill', own);
  await shows(region('Data centres'), /2 of 3 healthy\. DC \w leads/);
  expect(await dc(own)).toMatch(/unreachable.*not in DNS/);
  expect(await region('SRV records').innerText()).not.toContain(`weft-${own}`);
  await shoot('dc-lost');
  const audit = await user.weft('audit', '-A');
  expect(audit.stderr).toContain(`DC ${own} did not answer`);

  await user.weft('dev', 'kill', second);
  await shows(page.locator('body'), /This view is stale\. DC \w has lost the quorum/);
  await shoot('stale');
  await user.weft('dev', 'revive', own);
  await shows(region('Data centres'), /2 of 3 healthy/);
  expect(await page.locator('body').innerText()).not.toContain('stale');
});
