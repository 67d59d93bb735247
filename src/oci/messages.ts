import { WeftError } from '../resources/errors.js';
import { GiB, MiB } from '../resources/quantity.js';

/** Rounded, unlike `formatSize`. */
export function roughSize(bytes: number): string {
  if (bytes >= 10 * GiB) return `${Math.round(bytes / GiB)}Gi`;
  return bytes >= MiB ? `${Math.round(bytes / MiB)}Mi` : `${Math.ceil(bytes / 1024)}Ki`;
}

/** Someone else's text, made fit to stand inside a message. */
export function tame(text: string): string {
  const line = text.replace(/[\p{C}\s]+/gu, ' ').trim();
  return line.length > 160 ? `${line.slice(0, 160)}…` : line;
}

export function badImage(why: string): WeftError {
  return new WeftError('invalid', `the image cannot be used: ${why}`);
}

export function tooLarge(maxBytes: number): WeftError {
  return badImage(
    `it is larger than this host's limit of ${roughSize(maxBytes)}. Use a smaller image, or ask an admin`,
  );
}
