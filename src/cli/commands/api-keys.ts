import type { KeyRole } from '../../resources/api-key.js';
import { parseDuration } from '../../resources/quantity.js';
import { type Globals, openContext } from '../context.js';
import { print } from '../output.js';
import { tell } from '../terminal.js';

interface Options extends Globals {
  role: KeyRole;
  function?: string[];
  model?: string[];
  ttl?: string;
  label?: Record<string, string>;
}

export async function create(options: Options, name: string): Promise<void> {
  const { role, function: functions, model: models, ttl, label: labels } = options;
  const { client, project } = await openContext(options);
  const expiresAt = ttl && new Date(Date.now() + parseDuration(ttl)).toISOString();
  const record = await client.apiKeys(project).create(name, { spec: { role, functions, models, expiresAt }, labels });
  print(options.output, record, () => console.log(record.status.key));
  tell(`Created the API key ${name} in the project ${project}. Keep it now: it cannot be shown again.`);
}
