import { type ApiKey, apiKeyKind } from '../resources/api-key.js';
import { codeOf, WeftError } from '../resources/errors.js';
import type { PutBody } from '../resources/kind.js';
import { Collection, type WriteOptions } from './collection.js';
import type { Transport } from './transport.js';

export class ApiKeys extends Collection<typeof apiKeyKind> {
  constructor(transport: Transport, project: string) {
    super(transport, apiKeyKind, project);
  }

  /** Makes a new key, which is in `status.key` of this answer and of no other. */
  async create(
    name: string,
    body: PutBody<typeof apiKeyKind> = { spec: {} },
    options: Omit<WriteOptions, 'ifMatch'> = {},
  ): Promise<ApiKey & { status: { key: string } }> {
    const record = await this.put(name, body, { ...options, createOnly: true }).catch((error) => {
      if (codeOf(error) !== 'precondition_failed') throw error;
      throw new WeftError(
        'precondition_failed',
        `there is an API key ${name} already, and it cannot be shown again: revoke it with "weft api-key rm ${name}", or choose another name`,
      );
    });
    const { key } = record.status;
    if (!key) throw new WeftError('internal', `the API key ${name} was made, but the answer does not hold it`);
    return { ...record, status: { ...record.status, key } };
  }
}
