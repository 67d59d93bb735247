import { apiKeyKind } from '../resources/api-key.js';
import { Collection } from './collection.js';
import type { Transport } from './transport.js';

export class ApiKeys extends Collection<typeof apiKeyKind> {
  constructor(transport: Transport, project: string) {
    super(transport, apiKeyKind, project);
  }
}
