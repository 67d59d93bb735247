import { writeFileSync } from 'node:fs';
import { describeApi } from '../dist/gateway/openapi.js';
import { allOperations } from '../dist/gateway/operations.js';
import { jsonSchemas } from '../dist/resources/json-schemas.js';

function write(path, content) {
  writeFileSync(new URL(`../docs/${path}`, import.meta.url), `${JSON.stringify(content, null, 2)}\n`);
}

write('openapi.json', describeApi(allOperations()));
for (const [name, schema] of Object.entries(jsonSchemas())) write(`schemas/${name}`, schema);
