import { createServer } from 'node:net';
import { fileURLToPath } from 'node:url';
import { loadPackageDefinition, Metadata, Server, ServerCredentials, status } from '@grpc/grpc-js';
import { loadSync } from '@grpc/proto-loader';

export const ECHO_PROTO = fileURLToPath(new URL('echo.proto', import.meta.url));
export const { Echo } = loadPackageDefinition(loadSync(ECHO_PROTO)).test;

/** A real gRPC server that does not listen yet. It notes each call's metadata, and whether the call was cancelled. */
export function grpcEcho(calls = []) {
  const note = (call) => {
    const seen = { metadata: call.metadata.getMap(), over: false };
    calls.push(seen);
    call.on('cancelled', () => Object.assign(seen, { over: true }));
  };
  const server = new Server();
  server.addService(Echo.service, {
    once(call, answer) {
      note(call);
      const { text } = call.request;
      const trailers = Metadata.fromHttp2Headers({ 'x-length': `${text.length}`, 'set-cookie': 'a=b' });
      answer(text.startsWith('fail') ? { code: status.OUT_OF_RANGE, details: text } : null, { text }, trailers);
    },
    spell(call) {
      for (const text of call.request.text) call.write({ text });
      call.end();
    },
    chat(call) {
      note(call);
      call.on('data', ({ text }) => call.write({ text: text.toUpperCase() })).on('end', () => call.end());
    },
  });
  const injector = server.createConnectionInjector(ServerCredentials.createInsecure());
  return createServer((socket) => injector.injectConnection(socket));
}
