import { createHash } from 'node:crypto';
import { createServer as createPlainServer } from 'node:http';
import { createServer } from 'node:https';
import { listen } from '../../src/runtime/listen.js';
import { corporateCa } from './corporate.js';
import { freshAddress } from './scope.js';

export const sha256Of = (data) => createHash('sha256').update(data).digest('hex');
const gitIdOf = (data) => createHash('sha1').update(`blob ${data.length}\0`).update(data).digest('hex');

/** Answers with `data`, or with the range of it that is asked for. */
export function sendFile(request, response, data) {
  const [, first, last] = /^bytes=(\d+)-(\d*)$/.exec(request.headers.range ?? '') ?? [];
  if (first === undefined) return response.writeHead(200, { 'content-length': data.length }).end(data);
  if (first >= data.length) return response.writeHead(416, { 'content-range': `bytes */${data.length}` }).end();
  const part = data.subarray(Number(first), last ? Number(last) + 1 : undefined);
  const range = `bytes ${first}-${Number(first) + part.length - 1}/${data.length}`;
  response.writeHead(206, { 'content-length': part.length, 'content-range': range }).end(part);
}

/**
 * An HTTPS file server on loopback, and a stand-in for Hugging Face on the same port. Its CDN is another origin.
 *
 *   const server = await startWeightsServer(scope);
 *   await client.registries.put('weights', { spec: server.registry });
 *   spec.weights = [server.add('tiny.gguf', bytes), server.addRepository('acme/tiny', { 'config.json': '{}' })];
 */
export async function startWeightsServer(scope, { plainHttp = false } = {}) {
  const address = freshAddress();
  const authority = plainHttp ? undefined : await corporateCa(scope);
  const tls = await authority?.issue([address]);
  const handlers = new Map();
  const repositories = new Map();
  /** Each has `host`, `path`, `range` and `authorization`. */
  const requests = [];

  function answerAsHub(request, response, { pathname, searchParams }) {
    const refuse = (status, code) => response.writeHead(status, { 'x-error-code': code }).end();
    const json = (body, headers) => response.writeHead(200, headers).end(JSON.stringify(body));
    const [, name, verb, revision, path] =
      /^(?:\/api\/models)?\/([^/]+\/[^/]+)\/(revision|tree|resolve)\/([^/]+)\/?(.*)$/.exec(pathname) ?? [];
    if (!name) return response.writeHead(404).end();
    const repository = repositories.get(name);
    if (!repository) return refuse(401, 'RepoNotFound');
    const commit = repository.refs.get(decodeURIComponent(revision)) ?? revision;
    const files = repository.commits.get(commit);
    if (!files) return refuse(404, 'RevisionNotFound');
    if (verb === 'revision') return json({ id: name, sha: commit, gated: repository.token ? 'manual' : false });
    const mayRead = !repository.token || request.headers.authorization === `Bearer ${repository.token}`;
    const isLarge = (path) => /\.(safetensors|gguf|bin)$/.test(path);
    if (verb === 'tree') {
      const entries = [...files].flatMap(([path, data]) => [
        ...(path.includes('/')
          ? [{ type: 'directory', oid: gitIdOf(path), size: 0, path: path.replace(/\/[^/]*$/, '') }]
          : []),
        {
          type: 'file',
          path,
          size: data.length,
          oid: gitIdOf(isLarge(path) ? 'a pointer' : data),
          ...(isLarge(path) && {
            lfs: { oid: sha256Of(data), size: data.length, pointerSize: 134 },
            xetHash: sha256Of(path),
          }),
        },
      ]);
      const from = Number(searchParams.get('cursor'));
      const to = from + repository.pageSize;
      // As a mirror's does, the link leads to another origin.
      const link = `<${cdn}${pathname}?recursive=true&cursor=${to}>; rel="next"`;
      return json(entries.slice(from, to), to < entries.length ? { link } : {});
    }
    if (!mayRead) return refuse(request.headers.authorization ? 403 : 401, 'GatedRepo');
    const data = files.get(decodeURIComponent(path));
    if (!data) return refuse(404, 'EntryNotFound');
    if (!isLarge(path)) return sendFile(request, response, data);
    handlers.set(`/blobs/${sha256Of(data)}`, (request, response) => sendFile(request, response, data));
    response.writeHead(302, { location: `${cdn}/blobs/${sha256Of(data)}?signature=signed` }).end();
  }

  const start = async () => {
    const handle = (request, response) => {
      const url = new URL(request.url, origin);
      const { host, range, authorization } = request.headers;
      requests.push({ host, path: url.pathname, range, authorization });
      (handlers.get(url.pathname) ?? answerAsHub)(request, response, url);
    };
    const server = tls ? createServer({ cert: tls.cert, key: tls.key }, handle) : createPlainServer(handle);
    scope.add(await listen(server, 'a server of weights', { address, port: 0 }));
    return `${plainHttp ? 'http' : 'https'}://${address}:${server.address().port}`;
  };
  const origin = await start();
  const cdn = await start();

  return {
    origin,
    cdn,
    requests,
    /** The spec of the Registry record that allows it. */
    registry: {
      host: new URL(origin).host,
      otherHosts: [new URL(cdn).host],
      ...(plainHttp ? { plainHttp } : { ca: authority.ca }),
    },
    /** Serves a file, and returns its entry for `weights`. `handle(request, response, data)` can misbehave. */
    add(name, content, handle = sendFile) {
      const data = Buffer.from(content);
      handlers.set(`/files/${name}`, (request, response) => handle(request, response, data));
      return { url: `${origin}/files/${name}`, sha256: sha256Of(data) };
    },
    /** The requests for a file of `add`, without the gateway's probes. */
    downloadsOf: (name) => requests.filter(({ path, range }) => path === `/files/${name}` && range !== 'bytes=0-0'),
    /** Commits `contents`, by path, and returns the entry for `weights`. With `token` the repository is gated. */
    addRepository(name, contents, { token, branch = 'main', pageSize = 1000 } = {}) {
      const files = new Map(Object.entries(contents).map(([path, content]) => [path, Buffer.from(content)]));
      const { refs = new Map(), commits = new Map() } = repositories.get(name) ?? {};
      const commit = gitIdOf(`${name} ${commits.size}`);
      repositories.set(name, { token, pageSize, refs: refs.set(branch, commit), commits: commits.set(commit, files) });
      return { huggingFace: name, endpoint: origin };
    },
  };
}
