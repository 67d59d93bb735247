import { z } from 'zod';
import { clusterFileSchema } from './cluster-file.js';
import { agentConfigSchema, clientConfigSchema, nodeConfigSchema } from './config.js';
import { manifestSchema } from './manifest.js';

/** JSON Schemas of the files that people write, for their editors, by file name. */
export function jsonSchemas(): Record<string, object> {
  const record = manifestSchema.meta({ id: 'Record' });
  const schemas = {
    manifest: z.union([record, z.array(record)]),
    agent: agentConfigSchema,
    node: nodeConfigSchema,
    client: clientConfigSchema,
    cluster: clusterFileSchema,
  };
  return Object.fromEntries(
    Object.entries(schemas).map(([name, schema]) => [
      `${name}.json`,
      z.toJSONSchema(schema, { io: 'input', target: 'draft-7' }),
    ]),
  );
}
