import { kinds } from '../resources/kinds.js';
import { auditRoutes } from './audit-routes.js';
import { backupRoutes } from './backup-routes.js';
import { chartRoutes } from './chart-routes.js';
import { clusterRoutes } from './cluster-routes.js';
import { eventRoutes } from './event-routes.js';
import { fleetRoutes } from './fleet-routes.js';
import { functionRoutes } from './function-routes.js';
import { hostRoutes } from './host-routes.js';
import { imageRoutes } from './image-routes.js';
import { lockRoutes } from './lock-routes.js';
import { manifestRoutes } from './manifest-routes.js';
import { microVmRoutes } from './microvm-routes.js';
import { modelRoutes } from './model-routes.js';
import { occupancyRoutes } from './occupancy-routes.js';
import { describeApi } from './openapi.js';
import type { Operation } from './operation.js';
import { recordRoutes } from './record-routes.js';
import { restoreRoutes } from './restore-routes.js';
import { sessionRoutes } from './session-routes.js';
import { strayRoutes } from './stray-routes.js';
import { taskRoutes } from './task-routes.js';
import { usageRoutes } from './usage-routes.js';

/** Every route of the gateway. */
export function allOperations(): Operation[] {
  let document: object | undefined;
  const describe = (): object => {
    document ??= describeApi(operations);
    return document;
  };
  const operations: Operation[] = [
    ...clusterRoutes(describe),
    ...backupRoutes(),
    ...restoreRoutes(),
    ...Object.values(kinds).flatMap(recordRoutes),
    ...hostRoutes(),
    ...fleetRoutes(),
    ...strayRoutes(),
    ...occupancyRoutes(),
    ...microVmRoutes(),
    ...sessionRoutes(),
    ...functionRoutes(),
    ...taskRoutes(),
    ...modelRoutes(),
    ...usageRoutes(),
    ...eventRoutes(),
    ...auditRoutes(),
    ...imageRoutes(),
    ...chartRoutes(),
    ...lockRoutes(),
    ...manifestRoutes(),
  ];
  return operations;
}
