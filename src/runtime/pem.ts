import { X509Certificate } from 'node:crypto';
import { WeftError } from '../resources/errors.js';

/** Every certificate in `pem`, which must hold at least one. TLS itself passes over a damaged one without a word. */
export function certificatesIn(pem: string, what: string): [X509Certificate, ...X509Certificate[]] {
  const [first, ...rest] = pem
    .split(/(?=-----BEGIN CERTIFICATE-----)/)
    .filter((block) => block.startsWith('-----BEGIN CERTIFICATE-----'))
    .map((block, index) => {
      try {
        return new X509Certificate(block);
      } catch {
        throw new WeftError('invalid', `${what} is damaged: its certificate number ${index + 1} cannot be read`);
      }
    });
  if (!first) throw new WeftError('invalid', `${what} holds no certificate in PEM ("-----BEGIN CERTIFICATE-----")`);
  return [first, ...rest];
}
