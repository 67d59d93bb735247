import { GiB, MiB } from '../../resources/quantity.js';

const SHORT = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

export function short(amount: number): string {
  return SHORT.format(amount);
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`;
}

export function sizeText(bytes: number): string {
  const [size, unit] = bytes >= 1024 * GiB ? [1024 * GiB, 'Ti'] : bytes >= GiB ? [GiB, 'Gi'] : [MiB, 'Mi'];
  return bytes === 0 ? '0' : `${Number((bytes / size).toFixed(1))}${unit}`;
}

export function clockOf(time: string): string {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

/** The server's messages are written to follow "error:". */
export function asSentence(message: string): string {
  return message.replace(/^\p{Ll}(?=\p{Ll}*\b)/u, (first) => first.toUpperCase()).replace(/(?<![.?!])$/, '.');
}
