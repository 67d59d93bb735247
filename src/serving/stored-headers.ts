import type { AnswerHead } from '../rpc/worker-contract.js';

const HOP_BY_HOP = ['connection', 'keep-alive', 'proxy-connection', 'te', 'trailer', 'transfer-encoding', 'upgrade'];

/** An answer's headers without those of its hop, and the length that its body must have, if they name one. */
export function endToEnd({ status, headers }: AnswerHead, method: string): { headers: string[]; length?: number } {
  const pairs = headers.flatMap((name, index) => (index % 2 === 0 ? [{ name, value: headers[index + 1] ?? '' }] : []));
  const valuesOf = (wanted: string): string[] => pairs.filter(({ name }) => name === wanted).map(({ value }) => value);
  const named = valuesOf('connection').flatMap((value) => value.split(',').map((name) => name.trim().toLowerCase()));
  const dropped = new Set([...HOP_BY_HOP, ...named]);
  const lengths = valuesOf('content-length').join();
  if (!/^\d{1,15}$/.test(lengths)) dropped.add('content-length');
  const kept = pairs.filter(({ name }) => !dropped.has(name)).flatMap(({ name, value }) => [name, value]);
  if (method === 'HEAD' || status === 204 || status === 304) return { headers: kept, length: 0 };
  return dropped.has('content-length') ? { headers: kept } : { headers: kept, length: Number(lengths) };
}
