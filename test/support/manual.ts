// The pages of the manual, and the code in them.
import { readdirSync, readFileSync } from 'node:fs';
import { packageFile } from '../../src/runtime/files.js';

const guides = readdirSync(packageFile('docs')).filter((name) => name.endsWith('.md'));

export const PAGES = ['README.md', 'CONTRIBUTING.md', ...guides.map((name) => `docs/${name}`)];

export const textOf = (page) => readFileSync(packageFile(page), 'utf8');

export function blocksOf(page, language) {
  return [...textOf(page).matchAll(/^```(\w*)\n(.*?)^```/gms)]
    .filter(([, tag]) => tag === language)
    .map(([, , code]) => code);
}

/** The lines of a page's shell blocks, with continuations joined and comments dropped. */
export function commandsOf(page) {
  return blocksOf(page, 'sh')
    .flatMap((block) => block.replace(/\\\n\s*/g, '').split('\n'))
    .map((line) => line.replace(/(^| +)# .*/, '').replaceAll('npx weft', 'weft'))
    .filter(Boolean);
}
