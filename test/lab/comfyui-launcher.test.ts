// The launcher and its guard, with a real Python and aiohttp, around a stand-in for ComfyUI's main.py.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, existsSync, mkdirSync, readdirSync, truncateSync, utimesSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { dirname, join } from 'node:path';
import { json, text } from 'node:stream/consumers';
import { beforeAll, expect, it } from 'vitest';
import { comfyUiLaunch } from '../../src/control/comfyui.js';
import { generateImages } from '../../src/inference/comfyui.js';
import { listingsOf } from '../../src/resources/comfyui-files.js';
import { packageFile } from '../../src/runtime/files.js';
import { runProgram } from '../../src/runtime/processes.js';
import { condaPython } from '../support/programs.js';
import { freshAddress, tempDir, testScope } from '../support/scope.js';

const KEY = 'the-key-of-this-replica';
let python;

beforeAll(async () => {
  python = await condaPython();
});

const MAKE_ARCHIVE = `
import io, json, sys, tarfile, zipfile
path, kind, files = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
with zipfile.ZipFile(path, "w") if kind == "zip" else tarfile.open(path, "w:gz") as archive:
    for name, text in files.items():
        member = tarfile.TarInfo(name)
        member.size = len(text)
        archive.writestr(name, text) if kind == "zip" else archive.addfile(member, io.BytesIO(text.encode()))
`;

/** Runs what `comfyUiLaunch` gives, with a folder for the guest's root and a loopback address for its own. */
async function launch({ files = {}, nodes = {}, args = [], key = KEY, workdir = 'ComfyUI' }) {
  const scope = testScope();
  const root = tempDir(scope);
  const address = freshAddress();
  const { command, config, env, port, healthPath, keyVariable } = comfyUiLaunch({ profile: { args } });
  const configFiles = Object.entries(config).map(([name, content]) => [`run/weft/config/${name}`, content]);
  for (const [path, content] of [...configFiles, ...Object.entries(files)]) {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), content);
  }
  for (const [name, [kind, members]] of Object.entries(nodes)) {
    mkdirSync(join(root, 'weights/custom_nodes'), { recursive: true });
    await runProgram([
      python,
      '-c',
      MAKE_ARCHIVE,
      join(root, 'weights/custom_nodes', name),
      kind,
      JSON.stringify(members),
    ]);
  }
  cpSync(packageFile('test/support/comfyui-main.py'), join(root, 'ComfyUI/main.py'));
  const mapped = command.map((word) => (word === '0.0.0.0' ? address : word.startsWith('/') ? root + word : word));
  const child = spawn(python, mapped, {
    cwd: join(root, workdir),
    env: { ...env, TMPDIR: root, [keyVariable]: key },
    stdio: ['ignore', 'ignore', 'pipe'],
  });
  const exit = Promise.all([text(child.stderr), once(child, 'close')]).then(([stderr, [code]]) => ({ code, stderr }));
  scope.defer(() => child.kill('SIGKILL') && exit);
  const ask = (path, authorization = `Bearer ${KEY}`, method = 'GET') =>
    fetch(`http://${address}:${port}${path}`, { method, headers: { authorization } });
  return {
    root,
    exit,
    ask,
    get: async (path) => (await ask(path)).json(),
    healthy: () => expect.poll(async () => (await ask(healthPath, '')).status).toBe(200),
    link: async () => ({ socket: connect(port, address), authorization: `Bearer ${KEY}` }),
  };
}

it('demands the key on every path but that of health, even with custom nodes turned off', async () => {
  const { ask, get, healthy } = await launch({ args: ['--disable-all-custom-nodes'] });
  await healthy();
  for (const [method, path] of [
    ['GET', '/object_info'],
    ['GET', '/internal/logs'],
    ['GET', '/main.py'],
    ['GET', '/weft/health/more'],
    ['OPTIONS', '/prompt'],
    ['POST', '/prompt'],
    ['DELETE', '/weft/results'],
  ])
    for (const authorization of ['', KEY, 'Bearer ', `Bearer ${KEY}x`, 'Bearer é'])
      expect([path, (await ask(path, authorization, method)).status]).toEqual([path, 401]);
  expect(await get('/internal/logs')).toMatchObject({ key: null });
});

it('loads custom nodes from archives, offers files by the names that admission expects, and leaves no image behind', async () => {
  const weights = [
    'bare.safetensors',
    'checkpoints/xl/base.safetensors',
    'clip/t5.sft',
    'unet/flux.sft',
    't2i_adapter/a.pth',
    'ipadapter/b.bin',
  ];
  const { get, healthy, link } = await launch({
    files: {
      ...Object.fromEntries(weights.map((path) => [`weights/${path}`, path])),
      'volumes/tuned/out/cats.safetensors': 'cats',
    },
    nodes: {
      tarred: [
        'tar',
        { 'repo-1.0/__init__.py': 'from .more import *', 'repo-1.0/more.py': 'NODE_CLASS_MAPPINGS = {"A": 1}' },
      ],
      zipped: ['zip', { '__init__.py': 'NODE_CLASS_MAPPINGS = {"B": 1}', 'inner/__init__.py': '' }],
    },
  });
  await healthy();
  const { nodes, output } = await get('/object_info');
  expect(nodes).toEqual({ tarred: ['A'], zipped: ['B'] });
  for (const { folder, name } of weights.flatMap(listingsOf)) expect(await get(`/models/${folder}`)).toContain(name);
  expect(await get('/models/loras')).toEqual(['tuned/out/cats.safetensors']);

  // Sparse, and more than is ever kept.
  writeFileSync(join(output, 'uncollected.png'), '');
  truncateSync(join(output, 'uncollected.png'), 3 * 2 ** 30);
  utimesSync(join(output, 'uncollected.png'), 1, 1);
  writeFileSync(join(output, 'of-another-call.png'), 'image');
  for (const [checkpoint, content] of [
    ['bare.safetensors', 'bare.safetensors'],
    ['xl/base.safetensors', 'checkpoints/xl/base.safetensors'],
    ['tuned/out/cats.safetensors', 'cats'],
  ]) {
    const call = { fields: { prompt: 'a fox', n: 2 }, signal: new AbortController().signal };
    const { body } = await generateImages(call, { name: 'sd', spec: { comfyui: { checkpoint } }, internal: {} }, link);
    const images = (await json(body)).data.map(({ b64_json }) => JSON.parse(atob(b64_json)));
    expect(images).toEqual(Array(2).fill({ checkpoint: content, texts: ['a fox', ''] }));
  }
  await expect.poll(() => readdirSync(output)).toEqual(['of-another-call.png']);
});

it.for([
  ['no key', { key: '' }, 'not started without a key'],
  ['no main.py', { workdir: '.' }, "set the profile's workdir"],
  ['a node that is no archive', { files: { 'weights/custom_nodes/bad': '<html>' } }, 'node bad: it is neither'],
  ['a node that is no package', { nodes: { bad: ['zip', { 'a.txt': '' }] } }, 'node bad: it needs an __init__.py'],
  ['a node that leaves its folder', { nodes: { bad: ['tar', { '../../out.py': '' }] } }, 'outside the destination'],
])('does not start with %s, and says why', async ([, options, reason]) => {
  const { exit, root } = await launch(options);
  expect(await exit).toEqual({ code: 1, stderr: expect.stringContaining(reason) });
  expect(existsSync(join(root, 'out.py'))).toBe(false);
});
