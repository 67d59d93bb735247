// The keys of providers and peers. Files are read synchronously, so that a listing or a call never sees an old answer.

import { closeSync, constants, openSync, readSync, type Stats, statSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import type { State } from '../raft-view/state.js';
import { codeOf } from '../resources/errors.js';
import { keyIn, keySecretId, LONGEST_KEY, type RemoteAccess } from '../resources/remote.js';
import type { Sealed } from '../resources/stored.js';
import { type Keyring, unseal } from '../runtime/secrets.js';

/** Under load, calls share one `stat`. */
const RECHECK_MS = 1;
/** A file that is written twice within one tick of its file system's clock keeps its times. */
const CLOCK_TICK_MS = 2000;
/** A shell's `>` empties a file before it writes. */
const REWRITE_MS = 500;

/** `trouble` is shown to a project's viewers, so it holds no path and nothing of the text. */
type Key = { key: string | undefined; trouble?: undefined } | { key?: undefined; trouble: string };

interface KeyFile {
  found: Key;
  checkedAt: number;
  /** Set once a change could not leave it as it is. */
  stamp?: string | undefined;
}

const valuesSchema = z.record(z.string(), z.string());

function parseKey(text: string, source: string): Key {
  const key = keyIn(text);
  if (key) return { key };
  return { trouble: `${source} ${text.trim() ? 'must hold one key, in printable ASCII with no space' : 'is empty'}` };
}

function readKey(path: string, stats: Stats, source: string): Key {
  if (!stats.isFile()) return { trouble: `${source} is not a regular file` };
  if (stats.size > LONGEST_KEY) return { trouble: `${source} is larger than ${LONGEST_KEY / 1024}Ki` };
  // It may have become a FIFO, or have grown, since the `stat`.
  const file = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOCTTY);
  try {
    const bytes = Buffer.allocUnsafe(LONGEST_KEY + 1);
    return parseKey(bytes.toString('utf8', 0, readSync(file, bytes)), source);
  } finally {
    closeSync(file);
  }
}

function checkFile(dir: string, name: string, last: KeyFile | undefined): Omit<KeyFile, 'checkedAt'> {
  const [path, source] = [join(dir, name), `the key file ${name}`];
  try {
    const stats = statSync(path, { throwIfNoEntry: false });
    if (!stats) return { found: { trouble: `${source} does not exist` } };
    const stamp = `${stats.dev} ${stats.ino} ${stats.size} ${stats.ctimeMs}`;
    if (stamp === last?.stamp) return last;
    const ageMs = Math.abs(Date.now() - stats.ctimeMs);
    if (stats.isFile() && stats.size === 0 && ageMs < REWRITE_MS && last?.found.key) return { found: last.found };
    return { found: readKey(path, stats, source), stamp: ageMs > CLOCK_TICK_MS ? stamp : undefined };
  } catch (error) {
    return { found: { trouble: `${source} cannot be read (${codeOf(error)})` } };
  }
}

export class RemoteKeys {
  readonly #files = new Map<string, KeyFile>();
  /** A secret that changes is sealed anew. */
  readonly #secrets = new WeakMap<Sealed, Map<string, Key>>();

  constructor(
    private readonly state: State,
    private readonly keyring: Keyring,
    private readonly dir: string | undefined,
  ) {}

  /** `project` is a model's; a peer has none. */
  of(access: RemoteAccess, project?: string): Key {
    if (access.keyFile) return this.#fromFile(access.keyFile);
    const id = keySecretId(access, project);
    return id && access.keySecret ? this.#fromSecret(id, access.keySecret.key) : { key: undefined };
  }

  keepOnly(inUse: readonly RemoteAccess[]): void {
    const names = new Set(inUse.map(({ keyFile }) => keyFile));
    for (const name of this.#files.keys()) if (!names.has(name)) this.#files.delete(name);
  }

  #fromFile(name: string): Key {
    if (!this.dir) return { trouble: `the key file ${name} does not exist: the appliance has no key folder` };
    const [last, now] = [this.#files.get(name), performance.now()];
    if (last && now - last.checkedAt < RECHECK_MS) return last.found;
    const file = { ...checkFile(this.dir, name, last), checkedAt: now };
    this.#files.set(name, file);
    return file.found;
  }

  #fromSecret(id: string, name: string): Key {
    const sealed = this.state.get('secrets', id)?.row.internal.data;
    if (!sealed) return { trouble: 'the secret with its key does not exist' };
    const keys = this.#secrets.get(sealed) ?? new Map<string, Key>();
    const known = keys.get(name);
    if (known) return known;
    const found = this.#open(id, sealed, name);
    this.#secrets.set(sealed, keys.set(name, found));
    return found;
  }

  #open(id: string, sealed: Sealed, name: string): Key {
    try {
      const values = valuesSchema.parse(JSON.parse(unseal(this.keyring, sealed, `secrets/${id}`)));
      const text = Object.hasOwn(values, name) ? values[name] : undefined;
      return text === undefined
        ? { trouble: `its secret has no key ${name}` }
        : parseKey(text, `the key ${name} of its secret`);
    } catch {
      return { trouble: "its secret cannot be opened with this appliance's keys" };
    }
  }
}
