// Installs the dependencies and compiles src/, each only when its input changed. It writes nothing to stdout, because
// npm may run it in front of any `npx weft` whose output a script reads.
import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));

async function step(title, stampFile, inputs, work) {
  const hash = createHash('sha256');
  for (const file of inputs) hash.update(file).update(readFileSync(file));
  const stamp = hash.digest('hex');
  if (existsSync(stampFile) && readFileSync(stampFile, 'utf8') === stamp) return;
  console.error(`weft: ${title}`);
  await work();
  writeFileSync(stampFile, stamp);
}

function run(program, args) {
  // `npm install --global` hands its own target down, and the inner install would put the build tools there.
  const outer = /^npm_config_(global|prefix|local_prefix|location|omit|dry_run|install_links)$/i;
  const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !outer.test(name)));
  const { status, error } = spawnSync(program, args, { env, stdio: ['ignore', 2, 2] });
  if (status === 0) return;
  console.error(`weft: "${program} ${args.join(' ')}" failed${error ? `: ${error.message}` : ''}`);
  process.exit(1);
}

const compiler = 'node_modules/.bin/tsc';

await step('installing dependencies', 'node_modules/.weft-stamp', ['package-lock.json'], () => {
  const justInstalled = ['ci', 'install'].includes(process.env.npm_command) && existsSync(compiler);
  if (!justInstalled) run('npm', ['ci', '--include=dev', '--ignore-scripts', '--loglevel=error']);
});

const sources = readdirSync('src', { recursive: true })
  .filter((file) => /\.\w+$/.test(file))
  .map((file) => `src/${file}`)
  .sort();

await step(
  'compiling',
  'dist/.stamp',
  ['package-lock.json', 'tsconfig.json', 'scripts/build-console.js', ...sources],
  async () => {
    rmSync('dist', { recursive: true, force: true });
    run(compiler, []);
    await import('./build-console.js');
    const { writeOutline } = await import('../dist/cli/outline.js');
    const { buildProgram } = await import('../dist/cli/program.js');
    writeOutline(buildProgram());
  },
);
