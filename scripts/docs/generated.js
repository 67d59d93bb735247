import { buildProgram } from '../../dist/cli/program.js';
import { describeApi } from '../../dist/gateway/openapi.js';
import { allOperations } from '../../dist/gateway/operations.js';
import { jsonSchemas } from '../../dist/resources/json-schemas.js';
import { cliReference } from './cli-reference.js';
import { configReference } from './config-reference.js';

const json = (content) => `${JSON.stringify(content, null, 2)}\n`;

/** The text of each file under docs/ that comes from the code. */
export function generatedDocs() {
  const { page, schemas } = configReference(jsonSchemas());
  return {
    'cli.md': cliReference(buildProgram()),
    'config.md': page,
    'openapi.json': json(describeApi(allOperations())),
    ...Object.fromEntries(Object.entries(schemas).map(([name, schema]) => [`schemas/${name}`, json(schema)])),
  };
}
