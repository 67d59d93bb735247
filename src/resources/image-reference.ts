import { quote, WeftError } from './errors.js';
import { digestSchema } from './image-source.js';

export interface RegistryReference {
  host: string;
  repository: string;
  tag?: string;
  digest?: string;
}

const LABEL = '[a-z0-9](?:[a-z0-9-]*[a-z0-9])?';
const HOST = new RegExp(`^(?:${LABEL}(?:\\.${LABEL})*|\\[[0-9a-f:]+\\])(?::[1-9][0-9]{0,4})?$`);
const COMPONENT = /^[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*$/;
const TAG = /^\w[\w.-]{0,127}$/;

/**
 * Undefined for a plain name (no tag, digest or slash), which is a project's own or a built-in image.
 * Anything else is read as Docker reads it.
 */
export function parseReference(text: string): RegistryReference | undefined {
  if (!/[:@/]/.test(text)) return undefined;
  const refuse = (why: string): WeftError => new WeftError('invalid', `${quote(text)} is no image reference: ${why}`);
  if (text.includes('://')) throw refuse('leave out the scheme, as in registry.example.com/team/app:1.2');

  const [tagged, digest] = splitAt(text, text.indexOf('@'));
  const colon = tagged.lastIndexOf(':');
  const [name, tag] = splitAt(tagged, colon > tagged.lastIndexOf('/') ? colon : -1);
  if (digest !== undefined && !digestSchema.safeParse(digest).success) {
    throw refuse('a digest is sha256: and 64 lower-case hex digits');
  }
  if (tag !== undefined && !TAG.test(tag)) {
    throw refuse('a tag is 1 to 128 letters, digits, "_", "." and "-", and begins with neither "." nor "-"');
  }
  if (name.length > 255) throw refuse('its name is longer than 255 characters');

  const [first, rest] = splitAt(name, name.indexOf('/'));
  const hasHost = rest !== undefined && (/[.:A-Z]/.test(first) || first === 'localhost');
  const host = hasHost && first.toLowerCase() !== 'index.docker.io' ? first.toLowerCase() : 'docker.io';
  const path = hasHost ? rest : name;
  if (!HOST.test(host) || !URL.canParse(`https://${host}`)) throw refuse('its registry is not HOST or HOST:PORT');
  if (!path.split('/').every((component) => COMPONENT.test(component))) {
    throw refuse('a repository is lower-case letters and digits, joined by ".", "_", "-" or "/"');
  }

  const repository = host === 'docker.io' && !path.includes('/') ? `library/${path}` : path;
  if (digest === undefined) return { host, repository, tag: tag ?? 'latest' };
  return { host, repository, ...(tag !== undefined && { tag }), digest };
}

function splitAt(text: string, index: number): [string, string | undefined] {
  return index < 0 ? [text, undefined] : [text.slice(0, index), text.slice(index + 1)];
}
