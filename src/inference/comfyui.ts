import { WeftError } from '../resources/errors.js';
import type { StoredModel } from '../resources/stored-model.js';
import type { Answer } from '../serving/paths.js';
import type { EngineLink, ModelCall } from './model-call.js';

/**
 * Checks the call's fields, and only then asks `connect` for a replica. It closes the link, whatever happens.
 * Throws `invalid` with the field for the caller's mistakes, and `model_failed` or `model_timeout` for the engine's.
 */
export async function generateImages(
  _call: ModelCall,
  _model: StoredModel,
  _connect: () => Promise<EngineLink>,
): Promise<Answer> {
  throw new WeftError('internal', 'PLACEHOLDER');
}
