import { writeFileSync } from 'node:fs';
import { describeApi } from '../dist/gateway/openapi.js';
import { allOperations } from '../dist/gateway/operations.js';

writeFileSync(
  new URL('../docs/openapi.json', import.meta.url),
  `${JSON.stringify(describeApi(allOperations()), null, 2)}\n`,
);
