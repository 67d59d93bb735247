// What can be checked of the manual without a cluster. test/manual/ runs its commands.
import { spawnSync } from 'node:child_process';
import { existsSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { parse, parseAllDocuments } from 'yaml';
import { generatedDocs } from '../scripts/docs/generated.js';
import { buildProgram } from '../src/cli/program.js';
import { clusterFileSchema } from '../src/resources/cluster-file.js';
import { agentConfigSchema, clientConfigSchema, nodeConfigSchema } from '../src/resources/config.js';
import { manifestSchema } from '../src/resources/manifest.js';
import { packageFile } from '../src/runtime/files.js';
import { findOnPath } from '../src/toolchain/cache.js';
import { blocksOf, commandsOf, PAGES, textOf } from './support/manual.js';
import { tempDir, testScope } from './support/scope.js';

const proseOf = (page) => textOf(page).replace(/^```.*?^```/gms, '');

/** The arguments of each `weft` in some lines, as bash splits them. No program is run. */
function callsIn(lines) {
  const cwd = tempDir(testScope());
  const script = [
    String.raw`weft() { printf '%s\0' "$@" END >&3; }; command_not_found_handle() { echo word; }`,
    ...lines.map((line) => line.replace(/\S*\/bin\/weft/g, 'weft').replace(/ [<>] [\w./-]+/g, '')),
  ];
  writeFileSync(join(cwd, 'script'), `${script.join('\n')}\n`);
  const options = { cwd, env: { PATH: cwd, HOME: cwd }, stdio: ['ignore', 'ignore', 'pipe', 'pipe'], encoding: 'utf8' };
  const { output } = spawnSync(findOnPath('bash'), ['script'], options);
  expect(output[2]).not.toContain('syntax error');
  return output[3]
    .split('END\0')
    .filter(Boolean)
    .map((call) => call.split('\0').slice(0, -1));
}

function usageError(args) {
  const program = buildProgram();
  const disarm = (command) => {
    if (command.commands.length === 0 || command.name() === 'dev') command.action(() => {});
    command.configureOutput({ writeOut() {}, writeErr() {} }).commands.forEach(disarm);
  };
  disarm(program);
  return program.parseAsync(args, { from: 'user' }).then(
    () => [],
    (error) => `weft ${args.join(' ')}: ${error.message}`,
  );
}

const program = buildProgram();

/** A mention may leave out what a real call needs, so only its words are checked. */
function unknownIn(mention) {
  const [, ...words] = mention.split(/ (?:--|\\?\|) /)[0].split(/\s+/);
  let command = program;
  const options = ['--help', '--version'];
  return words.flatMap((word) => {
    options.push(...command.options.flatMap(({ long, short }) => [long, short]));
    if (word.startsWith('-')) return options.includes(word.split('=')[0]) ? [] : `${mention}: ${word}`;
    if (command.commands.length === 0 || !/^[a-z-]+$/.test(word)) return [];
    const next = command.commands.find((each) => [each.name(), ...each.aliases()].includes(word));
    command = next ?? command;
    return next ? [] : `${mention}: ${word}`;
  });
}

it('has the generated pages as the code gives them (run "npm run docs" after a change)', () => {
  for (const [path, text] of Object.entries(generatedDocs())) expect(textOf(`docs/${path}`) === text, path).toBe(true);
});

it('lists every page in the README', () => {
  expect(PAGES.slice(1).filter((page) => !textOf('README.md').includes(`](${page})`))).toEqual([]);
});

describe.each(PAGES)('%s', (page) => {
  it('links only to files and headings that exist', () => {
    const anchorsOf = (file) =>
      [...proseOf(file).matchAll(/^#+ (.*)/gm)].map(([, title]) =>
        title
          .toLowerCase()
          .replace(/[^\w -]/g, '')
          .replaceAll(' ', '-'),
      );
    const broken = [...proseOf(page).matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)].filter(([, path, anchor]) => {
      const file = path ? join(dirname(page), path) : page;
      return !existsSync(packageFile(file)) || (anchor && !anchorsOf(file).includes(anchor));
    });
    expect(broken.map(([link]) => link)).toEqual([]);
  });

  it('names only commands and options that exist, in its prose too', () => {
    const mentions = [...proseOf(page).matchAll(/`(weft [^`]+)`/g), ...textOf(page).matchAll(/^\$ (weft .*)/gm)];
    expect(mentions.flatMap(([, mention]) => unknownIn(mention))).toEqual([]);
  });

  it('has only commands that the CLI accepts', async () => {
    const lines = commandsOf(page).filter((line) => /\bweft /.test(line));
    expect((await Promise.all(callsIn(lines).map(usageError))).flat()).toEqual([]);
  });
});

describe('the YAML in the manual', () => {
  const documents = PAGES.flatMap((page) =>
    blocksOf(page, 'yaml').flatMap((block) =>
      parseAllDocuments(block.replaceAll('…', '0'.repeat(64))).map((each) => [page, each.toJS()]),
    ),
  );
  const whole = (page, at = 0) => parse(blocksOf(page, 'yaml')[at]);
  const [cluster, node] = [whole('docs/deploy.md'), whole('docs/operating.md', 1)];
  const [fn, model] = [whole('docs/functions.md'), whole('docs/models.md')];
  const microvm = { kind: 'MicroVM', name: 'app', spec: { image: 'busybox', flavor: 'tiny' } };
  const inSpec = (record) => (part) =>
    manifestSchema.safeParse({ ...record, spec: { ...record.spec, ...(part.spec ?? part) } });
  const readings = [
    ...[agentConfigSchema, clientConfigSchema].map((schema) => (all) => schema.safeParse(all)),
    (part) => clusterFileSchema.safeParse({ ...cluster, ...(Array.isArray(part) ? { dcs: part } : part) }),
    (part) => nodeConfigSchema.safeParse({ ...node, ...part }),
    ...[microvm, fn, model].map(inSpec),
  ];

  it('is a valid record or config file, or a part of one', () => {
    const isForDex = (document) => 'staticClients' in document;
    const isValid = (document) =>
      'kind' in document ? manifestSchema.safeParse(document).success : readings.some((read) => read(document).success);
    const invalid = documents.filter(([, document]) => !isForDex(document) && !isValid(document));
    expect(documents.length).toBeGreaterThan(20);
    expect(invalid).toEqual([]);
  });
});
