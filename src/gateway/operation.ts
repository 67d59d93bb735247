import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Duplex } from 'node:stream';
import type { z } from 'zod';
import type { Command, Outcome, Pins } from '../control/commands.js';
import type { Identity, Need } from '../control/grants.js';
import type { BlobStore } from '../jetstream/blob-store.js';
import type { Journal } from '../journal/journal.js';
import type { Replica } from '../raft-view/replica.js';
import type { View } from '../raft-view/view.js';
import type { AgentConfig } from '../resources/config.js';
import type { Access } from '../resources/kind.js';
import type { Cluster } from '../resources/messages.js';
import type { AgentPki } from '../runtime/pki.js';
import type { ImagePins } from './image-pins.js';
import type { TokenVerifier } from './tokens.js';
import type { WritePath } from './write-path.js';

/** The parts of the appliance that routes use. */
export interface Services {
  config: AgentConfig;
  pki: AgentPki;
  replica: Replica;
  view: View;
  tokens: TokenVerifier;
  write: WritePath;
  blobs: BlobStore;
  journal: Journal;
  /** Looks up the images and the weights that records name. */
  pins: Pick<ImagePins, 'pin'>;

  cluster(): Cluster;
}

/** A body that is sent as it comes. `signal` aborts when the caller leaves or loses the right to it. */
export interface Streamed {
  contentType: string;
  open(signal: AbortSignal): Promise<AsyncIterable<string | Uint8Array> | Uint8Array[]>;
}

/** A WebSocket, as a stream of strings for text messages and buffers for binary ones. `signal` is as for `Streamed`. */
export interface Upgraded {
  converse(socket: Duplex, signal: AbortSignal): Promise<void>;
}

/** An outcome whose body is JSON already. */
export interface Serialized extends Omit<Outcome, 'body'> {
  json: string | Buffer;
  /** What it was read at, if the view may have moved on since. */
  revision?: number;
}

export type Reply = Outcome | Serialized | Streamed | Upgraded;

/** One request, after its caller has been let in. */
export interface Call {
  services: Services;
  identity: Identity;
  /** The projects that its body names, for the audit log. */
  named: Set<string> | undefined;
  need: Need;
  /** From the path. */
  project: string | undefined;
  name: string;
  token: string;
  incoming: IncomingMessage;
  outgoing: ServerResponse;
  query<Schema extends z.ZodObject>(schema: Schema): z.output<Schema>;
  /** `limit` is a size. Default: the limit for every body. */
  body<Schema extends z.ZodType>(schema: Schema, limit?: string): Promise<z.output<Schema>>;
  /** A request that takes several transactions numbers them, and each gets its own idempotency record. */
  write(command: Command, extras?: { part?: number; pins?: Pins | undefined }): Promise<Outcome>;
  /** Lifts the limit on how long the body may take to arrive, and gives it as it comes. Only silence is limited. */
  upload(): AsyncIterable<Buffer>;
}

/** One route. The router, the access check and the OpenAPI file all come from this. */
export interface Operation {
  id: string;
  tag: string;
  method: 'get' | 'put' | 'post' | 'delete';
  /** With parameters in braces: `{project}` and `{name}`. */
  path: string;
  summary: string;
  access: Access | 'public' | 'join-token' | 'host-key';
  /** Whether `{name}` is the project that the caller needs a role in. */
  nameIsProject?: boolean;
  /** Whether a `signed-in` route is open to an API key that may only invoke. */
  forInvokers?: boolean;
  /** Without this, any query parameter is refused. */
  query?: z.ZodObject;
  body?: z.ZodType;
  /** The media type of a body that is not JSON. */
  upload?: string;
  /** Whether it goes in the audit log although it is a GET. */
  audited?: boolean;
  /** Set if it is no GET, and yet an Idempotency-Key does nothing for it. */
  keepsNoAnswer?: boolean;
  /** Request headers beside those that every read, or every write, takes. */
  headers?: readonly ('If-Match' | 'If-None-Match' | 'Last-Event-ID')[];
  answers: { [status: number]: { description: string; schema?: z.ZodType; stream?: string } | undefined };
  handle(call: Call): Reply | Promise<Reply>;
}
