import { WeftError } from '../resources/errors.js';
import { GiB, MiB } from '../resources/quantity.js';
import { withDeadline } from '../runtime/deadline.js';
import { pause } from '../runtime/waiting.js';
import { drop, extentOf, type FileServer, nameOf, Throttled } from './file-server.js';

/** The CDN of Hugging Face refuses a request for 50 GB or more. */
const PIECE_BYTES = 8 * GiB;
/** For one request. The next goes on from where it got to. */
const REQUEST_MS = 24 * 3_600_000;
const RECONNECT_MS = 200;
const LONGEST_WAIT_MS = 5 * 60_000;

interface Download {
  url: URL;
  bytes: number;
  /** How many bytes have been kept. */
  have(): number;
  keep(data: Buffer): Promise<void>;
}

function changedSize({ url, bytes }: Pick<Download, 'url' | 'bytes'>): WeftError {
  return new WeftError(
    'invalid',
    `${nameOf(url)} no longer has the ${bytes} bytes that it had when the model was written`,
  );
}

/** Throws unless the server has the file, with its size. */
export async function probe(
  file: Pick<Download, 'url' | 'bytes'>,
  server: FileServer,
  signal: AbortSignal,
): Promise<void> {
  const answer = await server.get(file.url, signal, [0, 0]);
  drop(answer);
  if ((extentOf(answer).total ?? file.bytes) !== file.bytes) throw changedSize(file);
}

async function fetchPiece(
  { url, bytes, have, keep }: Download,
  server: FileServer,
  signal: AbortSignal,
): Promise<void> {
  const changed = (): WeftError => changedSize({ url, bytes });
  const answer = await server.get(url, signal, [have(), Math.min(bytes, have() + PIECE_BYTES) - 1]);
  const { start, total = bytes } = extentOf(answer);
  let gathered: Buffer[] = [];
  let at = start;
  try {
    if (total !== bytes || answer.statusCode === 416) throw changed();
    if (start > have()) throw new WeftError('invalid', `${nameOf(url)} sends another part than the one asked for`);
    for await (const chunk of server.read(answer)) {
      if (at + chunk.length > bytes) throw changed();
      // A server that ignores ranges starts from the beginning.
      if (at + chunk.length > have()) gathered.push(chunk.subarray(Math.max(0, have() - at)));
      at += chunk.length;
      if (at - have() < MiB) continue;
      const data = Buffer.concat(gathered);
      gathered = [];
      await keep(data);
    }
    // Without a length, an end that comes with the connection's may be a break.
    if (answer.statusCode === 200 && at < bytes && answer.headers['transfer-encoding']) throw changed();
  } finally {
    drop(answer);
    if (gathered.length > 0) await keep(Buffer.concat(gathered));
  }
}

/** Fetches the rest of a file. After a break it connects again, for as long as each try gets further. */
export async function download(file: Download, server: FileServer, signal: AbortSignal): Promise<void> {
  const stuck = new WeftError('registry_unreachable', `${nameOf(file.url)} does not send the rest of the file`);
  let waitedAt: number | undefined;
  while (file.have() < file.bytes) {
    const before = file.have();
    try {
      await withDeadline(signal, REQUEST_MS, stuck, (limited) => fetchPiece(file, server, limited));
    } catch (error) {
      // Here, and not in the next try, so that the set's other files go on meanwhile.
      if (error instanceof Throttled && waitedAt !== before) {
        waitedAt = before;
        await pause(Math.min(error.waitMs, LONGEST_WAIT_MS), signal);
        continue;
      }
      const mayPass = error instanceof WeftError && error.code === 'registry_unreachable';
      if (!mayPass || file.have() === before) throw error;
      await pause(RECONNECT_MS, signal);
    }
    if (file.have() === before) throw stuck;
  }
}
