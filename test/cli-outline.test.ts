import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { packageFile } from '../src/runtime/files.js';
import { launch, WEFT } from './support/cli.js';
import { suiteScope, tempDir } from './support/scope.js';

const scope = suiteScope();

it('prints the help of the whole program without loading a schema', async () => {
  const bare = tempDir(scope);
  const needed = [
    'bin',
    'package.json',
    'dist/cli',
    'dist/resources/errors.js',
    'dist/resources/plain-text.js',
    'dist/runtime/version.js',
  ];
  for (const path of [...needed, 'node_modules/commander'])
    cpSync(packageFile(path), join(bare, path), { recursive: true, dereference: true });
  const [outlined, whole] = await Promise.all([
    launch(scope, [process.execPath, join(bare, 'bin/weft.js'), '--help']).done,
    launch(scope, [...WEFT, '--project', 'any', '--help']).done,
  ]);
  expect(whole.stdout).toContain('model|models');
  expect(outlined).toMatchObject({ code: 0, stdout: whole.stdout });
});
