import { writeFileSync } from 'node:fs';
import { generatedDocs } from './generated.js';

for (const [path, text] of Object.entries(generatedDocs()))
  writeFileSync(new URL(`../../docs/${path}`, import.meta.url), text);
