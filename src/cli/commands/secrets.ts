import { createReadStream } from 'node:fs';
import { codeOf, messageOf, WeftError } from '../../resources/errors.js';
import { secretKind } from '../../resources/secret.js';
import { validate } from '../../resources/validation.js';
import { type Globals, openContext } from '../context.js';
import { printRecord } from '../output.js';
import { writeSpec } from './spec-edits.js';

const MOST_BYTES = 64 * 1024;

async function readValue(file: string): Promise<string> {
  let bytes = Buffer.alloc(0);
  try {
    for await (const chunk of file === '-' ? process.stdin : createReadStream(file)) {
      bytes = Buffer.concat([bytes, chunk]);
      if (bytes.length > MOST_BYTES) throw new Error('it is larger than 64Ki');
    }
    return new TextDecoder('utf-8', { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch (error) {
    const cause =
      codeOf(error) === 'ERR_ENCODING_INVALID_ENCODED_DATA'
        ? 'it is not UTF-8 text; encode it with base64'
        : messageOf(error);
    throw new WeftError('invalid', `cannot take a secret from ${file}: ${cause}`);
  }
}

interface Options extends Globals {
  fromFile?: Record<string, string>;
  fromEnv?: string[];
  label?: Record<string, string>;
}

export async function setSecret(options: Options, name: string): Promise<void> {
  const data = new Map<string, string>();
  for (const [key, file] of Object.entries(options.fromFile ?? {})) data.set(key, await readValue(file));
  for (const [key = '', variable = key] of (options.fromEnv ?? []).map((each) => each.split('='))) {
    const value = process.env[variable];
    // The text after "=" may be the secret itself, given by mistake.
    if (value === undefined) throw new WeftError('invalid', `--from-env: the variable for the key ${key} is not set`);
    data.set(key, value);
  }
  const spec = validate(secretKind.spec, { data: data.size > 0 ? Object.fromEntries(data) : undefined });
  const { client, project } = await openContext(options);
  printRecord(options.output, secretKind, await writeSpec(client.secrets(project), name, options.label, () => spec));
}
