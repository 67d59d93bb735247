import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { stringify } from 'yaml';
import { readManifests } from '../src/cli/manifests.js';
import { packageFile } from '../src/runtime/files.js';
import { newUser } from './support/cli.js';
import { tempDir, testScope } from './support/scope.js';

function read(content, limit = 2 ** 24) {
  const path = join(tempDir(testScope()), 'm.yaml');
  writeFileSync(path, content);
  return readManifests([path], 'acme', limit);
}

const CLEAN = `kind: Flavor
name: big
spec:
  vcpu: 4
  ram: 256Gi
---
kind: MicroVM
name: web
spec:
  image: busybox
  flavor: big
  env: { VERSION: "1.10", ZIP: "007", FLAG: "no" }
`;
const RECORDS = [
  { kind: 'Flavor', name: 'big', labels: {}, spec: { vcpu: 4, ram: '256Gi', scratch: '1Gi' } },
  {
    kind: 'MicroVM',
    name: 'web',
    project: 'acme',
    labels: {},
    spec: { image: 'busybox', flavor: 'big', env: { VERSION: '1.10', ZIP: '007', FLAG: 'no' }, onHostLoss: 'stay' },
  },
];

describe('a manifest', () => {
  it.each([
    ['as it should be', CLEAN],
    ['with a byte order mark and CRLF', `\ufeff${CLEAN.replaceAll('\n', '\r\n')}`],
    ['in UTF-16', Buffer.from(`\ufeff${CLEAN}`, 'utf16le')],
    ['in big-endian UTF-16 with no mark', Buffer.from(CLEAN, 'utf16le').swap16()],
    ['with empty documents and comments', `---\n# nothing\n---\n${CLEAN}---\n...\n`],
    ['with a kind in lower case', CLEAN.replace('MicroVM', 'microvm')],
    ['with a number in quotes', CLEAN.replace('vcpu: 4', 'vcpu: "4"')],
    ['with bare numbers as env values', CLEAN.replaceAll('"', '')],
    ['with 256 GiB', CLEAN.replace('256Gi', '256 GiB')],
    ['with 256gi, and empty fields', CLEAN.replace('256Gi', '256gi\n  scratch:\nlabels:')],
    ['as a JSON list', JSON.stringify(RECORDS, null, '\t').replace('"1.10"', '1.10')],
    ['as ls prints it', stringify({ items: RECORDS, revision: '7' })],
  ])('reads the same %s', async (_, content) => {
    expect(await read(content)).toEqual(RECORDS);
  });

  it('takes 256G and 256GB as decimal', async () => {
    for (const ram of ['256G', '256GB']) expect((await read(CLEAN.replace('256Gi', ram)))[0].spec.ram).toBe('256G');
  });

  const bomb = `a0: &a0 [x, x]\n${Array.from({ length: 30 }, (_, n) => `a${n + 1}: &a${n + 1} [*a${n}, *a${n}]`).join('\n')}`;
  it.each([
    [CLEAN.replace('256Gi', '256'), 'm.yaml:5: spec.ram: needs a unit: give a size such as'],
    [CLEAN.replace('vcpu: 4', 'vcpu: 4\n  vcpu: 8'), 'm.yaml:5: the key vcpu is given twice'],
    [CLEAN.replace('flavor: big', 'flavour: big'), 'm.yaml:11: spec.flavour: unknown field; did you mean "flavor"?'],
    [CLEAN.replace('MicroVM', 'MicroMV'), 'm.yaml:7: kind: "MicroMV" is no kind; did you mean "MicroVM"?'],
    [CLEAN.replace('vcpu: 4', 'vcpu: 010'), 'm.yaml:4: spec.vcpu'],
    [CLEAN.replace('  ram', '\tram'), 'm.yaml:5: Tabs'],
    [`${CLEAN}---\n${CLEAN}`, 'm.yaml:15: name: Flavor big is given twice'],
    ['kind: Rule\nname: r\nspec: { az: different, host: same }', 'm.yaml:3: spec.host: contradicts'],
    [
      '[{"kind": "Project", "name": "a"},\n{"kind": "Project",\n"name": "b", "name": "c"}]',
      'm.yaml:3: the key "name" is given twice',
    ],
    ['[{"kind": "Project", "name": "a"},\n{"kind": "Project",\n"nmae": "b"}]', 'm.yaml:3: nmae: unknown field'],
    ['['.repeat(100_000), 'nested deeper than 64'],
    [bomb, 'alias'],
    [Buffer.from([0x6b, 0xe9, 0x3a]), 'not UTF-8'],
    ['# nothing', 'there are no records'],
    [CLEAN.replace('"no"', '!secret x'), 'm.yaml:12: a tag'],
    [CLEAN.replace('"no"', '*hunter2'), 'm.yaml:12: an alias ("*") has no anchor before it; put'],
    [CLEAN.replace('"no"', 'null'), 'spec.env.FLAG: has no value'],
  ])('is refused with its place and cause (%#)', async (content, message) => {
    await expect(read(content)).rejects.toThrow(message);
  });

  it('has the right lines in a list so long that it is read in pieces, and a limit', async () => {
    const list = Array.from({ length: 3000 }, (_, n) => `- kind: Project\n  name: p${n} # ${'x'.repeat(80)}\n`).join(
      '',
    );
    expect(await read(list)).toHaveLength(3000);
    await expect(read(`${list}- kind: Project\n  name: Bad\n`)).rejects.toThrow('m.yaml:6002: name');
    await expect(read(list, 1024)).rejects.toThrow('limit of 1Ki');
  });

  it('can be a folder', async () => {
    const dir = tempDir(testScope());
    mkdirSync(join(dir, 'sub'));
    const [flavor, vm] = CLEAN.split('---\n');
    for (const [name, text] of Object.entries({
      'a.yml': flavor,
      'sub/b.yaml': vm,
      'notes.txt': '{',
      '.hidden.yaml': '{',
    }))
      writeFileSync(join(dir, name), text);
    expect(await readManifests([dir], 'acme', 2 ** 20)).toEqual(RECORDS);
  });
});

describe('weft plan', () => {
  it('needs no cluster, and exits 0 although not everything fits', async () => {
    expect(await newUser(testScope()).json('plan', '-f', packageFile('examples/gpu-fleet.yaml'))).toEqual({
      placed: ['1b', '9c'].map((bus, n) => ({
        project: 'acme',
        name: `train-${n + 1}`,
        host: 'gpu-a1',
        gpus: [`0000:${bus}:00.0`],
      })),
      unplaced: [
        { project: 'acme', name: 'train-3', reasons: [expect.stringMatching(/^0 of 2 hosts fit: .*apple-vz/)] },
      ],
    });
  });
});
