import { WeftError } from '../resources/errors.js';
import { roundSize } from '../resources/quantity.js';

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
    `it is larger than this host's limit of ${roundSize(maxBytes)}. Use a smaller image, or ask an admin`,
  );
}
