import { requireRecord } from '../control/records.js';
import { WeftError } from '../resources/errors.js';
import { modelKind } from '../resources/model.js';
import { activityRoute } from './activity-route.js';
import type { Call, Operation } from './operation.js';
import { poolLogsRoute } from './pool-logs-route.js';

function poolOf(call: Call): string {
  const { id, row } = requireRecord(call.services.view, 'models', call);
  if (!row.internal.pool)
    throw new WeftError('conflict', `model ${id} runs outside this cluster, so its logs are not here`);
  return row.internal.pool;
}

export function modelRoutes(): Operation[] {
  return [poolLogsRoute(modelKind, poolOf), activityRoute('models')];
}
