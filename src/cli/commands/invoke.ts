import { createReadStream } from 'node:fs';
import { access, constants, readFile, stat } from 'node:fs/promises';
import { STATUS_CODES } from 'node:http';
import type { InvokeOptions } from '../../client/functions.js';
import { messageOf, WeftError } from '../../resources/errors.js';
import { MiB } from '../../resources/quantity.js';
import { type Globals, openContext } from '../context.js';
import { tell } from '../terminal.js';
import { printBytes } from './tenant-output.js';

/** A file up to this size is held in memory, so that the call can move to another DC. */
const MOST_HELD_BYTES = 32 * MiB;

interface Options extends Globals {
  method?: string;
  data?: string;
  header?: Record<string, string[]>;
  include?: boolean;
}

async function bodyOf(data: string | undefined): Promise<InvokeOptions['body']> {
  if (!data?.startsWith('@')) return data;
  const file = data.slice(1);
  if (file === '-') return process.stdin;
  try {
    await access(file, constants.R_OK);
    const stats = await stat(file);
    if (stats.isDirectory()) throw new Error('it is a folder');
    return stats.isFile() && stats.size <= MOST_HELD_BYTES ? await readFile(file) : createReadStream(file);
  } catch (error) {
    throw new WeftError('invalid', `--data: cannot read ${file}: ${messageOf(error)}`);
  }
}

export async function invoke(options: Options, name: string, path: string | undefined): Promise<void> {
  const body = await bodyOf(options.data);
  // undici takes some headers only as a single value.
  const headers = Object.fromEntries(
    Object.entries(options.header ?? {}).map(([field, values]) => [field, values.length > 1 ? values : values.join()]),
  );
  const { client, project } = await openContext(options);
  try {
    const answer = await client.functions(project).invoke(name, { method: options.method, path, headers, body });
    const status = `${answer.status} ${STATUS_CODES[answer.status] ?? ''}`.trim();
    if (options.include) {
      const lines = Object.entries(answer.headers).flatMap(([field, values = []]) =>
        [values].flat().map((value) => `${field}: ${value}`),
      );
      tell([status, ...lines, ''].join('\n'));
    }
    await printBytes(answer.body);
    if (answer.status >= 400) throw new WeftError('function_failed', `${name} answered ${status}`);
  } finally {
    // The answer may come before the input has ended.
    if (options.data === '@-') process.stdin.destroy();
    await client.close();
  }
}
