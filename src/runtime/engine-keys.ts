import { createHmac } from 'node:crypto';
import { WeftError } from '../resources/errors.js';
import type { Keyring } from './secrets.js';

/** The key that one replica demands. Every agent can derive it, and it opens no other. */
export function engineKeyOf({ current, keys }: Keyring, instance: string): string {
  const key = keys[current];
  if (!key) throw new WeftError('internal', `this appliance lacks the key ${current}`);
  const secret = createHmac('sha256', Buffer.from(key, 'base64')).update('weft engine keys v1').digest();
  return createHmac('sha256', secret).update(instance).digest('hex');
}
