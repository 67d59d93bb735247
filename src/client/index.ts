// The package's whole library interface. What is exported here must keep working in every later release.

export type { ApiKey } from '../resources/api-key.js';
export { type ErrorCode, type FieldError, WeftError } from '../resources/errors.js';
export type { Flavor } from '../resources/flavor.js';
export type { FunctionRecord } from '../resources/function.js';
export type { Host } from '../resources/host.js';
export type { Image } from '../resources/image.js';
export type { AuditLine, ClusterEvent } from '../resources/journal.js';
export type { Caller, Cluster } from '../resources/messages.js';
export type { MicroVM } from '../resources/microvm.js';
export type { Model } from '../resources/model.js';
export type { Peer } from '../resources/peer.js';
export type { Project } from '../resources/project.js';
export type { Registry } from '../resources/registry.js';
export type { Rule } from '../resources/rule.js';
export type { Secret } from '../resources/secret.js';
export type { Exec, SessionInput, SessionOutput } from '../resources/session.js';
export type { Task } from '../resources/task.js';
export type { UsageReport } from '../resources/usage-report.js';
export type { User } from '../resources/user.js';
export type { Volume } from '../resources/volume.js';
export type { FunctionAnswer, InvokeOptions } from './functions.js';
export type { HeldLock } from './locks.js';
export type { ChatOptions } from './models.js';
export type { ClientOptions } from './transport.js';
export type { UsageOptions } from './usage.js';
export type { WatchEvent } from './watch.js';
export { WeftClient } from './weft-client.js';
