// Bundles src/console for browsers, with the licences of all that goes into it.
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { build } from 'esbuild';

const outdir = 'dist/console';

const { metafile } = await build({
  entryPoints: ['main.tsx', 'main.css', 'index.html', 'icon.svg'].map((name) => `src/console/${name}`),
  loader: { '.html': 'copy', '.svg': 'copy' },
  outdir,
  bundle: true,
  minify: true,
  format: 'esm',
  target: 'es2023',
  legalComments: 'none',
  metafile: true,
  logLevel: 'warning',
});

const folders = Object.keys(metafile.inputs).flatMap(
  (path) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? [],
);
const notices = [...new Set(folders)].sort().map((folder) => {
  const { name, version } = JSON.parse(readFileSync(`${folder}/package.json`, 'utf8'));
  const licence = readdirSync(folder).find((file) => /^licen[sc]e/i.test(file));
  return `${name} ${version}\n\n${readFileSync(`${folder}/${licence}`, 'utf8').trim()}\n`;
});
writeFileSync(`${outdir}/licenses.txt`, `Weft's console holds these libraries.\n\n${notices.join('\n\n')}`);
