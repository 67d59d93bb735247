import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { clientConfigSchema, nodeConfigSchema } from '../src/resources/config.js';
import { formatSize, parseDuration, parseSize } from '../src/resources/quantity.js';
import { readConfig } from '../src/runtime/config-file.js';
import { readState } from '../src/runtime/files.js';
import { tempDir, testScope } from './support/scope.js';

describe('quantities', () => {
  it.each([
    ['256Gi', 256 * 2 ** 30],
    ['256 GiB', 256 * 2 ** 30],
    ['256gi', 256 * 2 ** 30],
    ['256G', 256e9],
    ['256GB', 256e9],
    ['1.5Ki', 1536],
    ['7B', 7],
  ])('reads %s', (text, bytes) => expect(parseSize(text)).toBe(bytes));

  it.each(['12 parsecs', '128', '', '-1Gi', '1e3Mi', 'Gi', '1Gii', '99999999999Pi'])('refuses the size %j', (text) => {
    expect(parseSize(text)).toBeNaN();
  });

  it('reads back every size that it writes', () => {
    const sizes = fc
      .tuple(fc.nat(8000), fc.constantFrom(1, 1000, 1024, 1e9, 2 ** 30, 2 ** 40))
      .map(([count, unit]) => count * unit);
    fc.assert(
      fc.property(sizes, (bytes) => parseSize(formatSize(bytes)) === bytes),
      { seed: 1 },
    );
  });

  it('reads durations, and none without a unit', () => {
    expect(['500ms', '10s', '1h30m', '7d', '10', 's'].map(parseDuration)).toEqual([
      500,
      10_000,
      5_400_000,
      604_800_000,
      Number.NaN,
      Number.NaN,
    ]);
  });
});

describe('files', () => {
  function saved(content) {
    const path = join(tempDir(testScope()), 'file.yaml');
    writeFileSync(path, content);
    return path;
  }
  const clean = 'version: 1\nzone: corp.example\ncaFile: ca.pem\n';

  it.each([
    ['a byte order mark', `\ufeff${clean}`],
    ['CRLF', clean.replaceAll('\n', '\r\n')],
    ['UTF-16', Buffer.from(`\ufeff${clean}`, 'utf16le')],
    ['JSON', '{"zone": "Corp.Example.", "caFile": "ca.pem"}'],
  ])('reads a config with %s, and paths from its own folder', async (_, content) => {
    const path = saved(content);
    expect(await readConfig(path, clientConfigSchema)).toEqual({
      version: 1,
      zone: 'corp.example',
      caFile: join(path, '../ca.pem'),
    });
  });

  it.each([
    ['name: a\nadress: 127.0.0.1', 'file.yaml:2: adress: unknown field; did you mean "address"?'],
    ['name: a\nname: b', 'file.yaml:2: the key name is given twice'],
    ['version: 2', 'version: this release reads version 1 only'],
    ['capacity: { ram: 12 parsecs }', 'capacity.ram: "12 parsecs" is not a size'],
    ['capacity: { ram: 4096 }', 'capacity.ram: needs a unit'],
    ['', 'is empty'],
  ])('refuses the config %j', async (content, message) => {
    await expect(readConfig(saved(content), nodeConfigSchema)).rejects.toThrow(message);
  });

  it('refuses a state file from a newer release', async () => {
    await expect(readState(saved('{"format": 2}'), clientConfigSchema)).rejects.toThrow(
      'format 2, from a newer release',
    );
  });
});
