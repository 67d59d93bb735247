// Reads and writes of small records. A store is `{ origin, ca, headers, path, body, read }`: a record's number follows
// `path`, `body` has %s where the value goes, and `read` finds the value in an answer's JSON.
import { Pool } from 'undici';
import { wrk } from './wrk.js';

const RECORDS = 500;
const CLIENTS = 32;

/** Write N goes to record N modulo RECORDS, with a value that no other write has. */
const WRITES = `
local path, body, run, sent
function init(args) path, body, run, sent = args[1], args[2], args[3], 0 end
function request()
  sent = sent + 1
  return wrk.format("PUT", path .. (sent % ${RECORDS}), nil, string.format(body, run .. "-" .. sent))
end`;

async function withCalls({ origin, ca, headers, path }, work) {
  const pool = new Pool(origin, { connect: { ca }, connections: 4 });
  const call = async (method, record, body) => {
    const answer = await pool.request({ method, path: path + record, headers, body });
    const text = await answer.body.text();
    if (answer.statusCode >= 300) throw new Error(`${origin}${path}${record} answered ${answer.statusCode}: ${text}`);
    return JSON.parse(text);
  };
  return work(call).finally(() => pool.close());
}

export function weftStore(weft, dc = weft.dcs[0]) {
  return {
    origin: dc.origin,
    ca: weft.ca,
    headers: { authorization: `Bearer ${weft.token}` },
    path: '/api/v1/projects/acme/rules/bench-',
    body: '{"spec":{"host":"different"},"labels":{"value":"%s"}}',
    read: ({ labels }) => labels.value,
  };
}

export async function readsOf(stage, store, seconds) {
  const value = crypto.randomUUID();
  await withCalls(store, (call) => call('PUT', 'read', store.body.replace('%s', value)));
  const result = await wrk(stage, `${store.origin}${store.path}read`, { seconds, headers: store.headers });
  const found = store.read(await withCalls(store, (call) => call('GET', 'read')));
  if (found !== value) throw new Error(`${store.origin} gave ${found} for ${value}`);
  return result;
}

export async function writesTo(stage, store, seconds, clients = CLIENTS) {
  const run = crypto.randomUUID().slice(0, 8);
  const { origin, headers, path, body } = store;
  const result = await wrk(stage, origin, {
    seconds,
    connections: clients,
    headers,
    script: WRITES,
    args: [path, body, run],
  });
  // wrk drops its first request, and those that were under way at the end may or may not have landed.
  const written = Array.from({ length: Math.min(RECORDS, result.requests - clients) }, (_, n) => (n + 2) % RECORDS);
  const values = await withCalls(store, (call) => Promise.all(written.map((record) => call('GET', record))));
  const old = values.map(store.read).filter((value) => {
    const [itsRun, sent] = value.split('-');
    return itsRun !== run || Number(sent) <= result.requests - RECORDS;
  });
  if (old.length > clients) throw new Error(`${old.length} records of ${origin} lack their last write`);
  return result;
}

/** Weft's own rate of durable writes, through its first DC. */
export function writeRate(stage, weft, seconds) {
  return writesTo(stage, weftStore(weft), seconds);
}
