import { createHmac } from 'node:crypto';
import type { Keyring } from './secrets.js';

/** The key that one replica demands. Every agent can derive it, and it opens no other. */
export function engineKeyOf({ current, keys }: Keyring, instance: string): string {
  const secret = createHmac('sha256', Buffer.from(keys[current] ?? '', 'base64'))
    .update('weft engine keys v1')
    .digest();
  return createHmac('sha256', secret).update(instance).digest('hex');
}
