// What "weft model deploy" makes of its options and of the spec that is there.

import { invalidField, listSome, quote } from '../../resources/errors.js';
import { type Model, modelKind, type Profile, profileName, profileSchema } from '../../resources/model.js';
import type { WeightSource } from '../../resources/weights.js';
import { accessFields, type RemoteOptions, requireKeyFor } from './remote-access.js';
import { type Fields, isField, merged, mergedSecrets, without } from './spec-edits.js';
import { specOf, type TemplateOptions, templateOf } from './template.js';

type Spec = Model['spec'];

export interface ModelOptions
  extends Partial<TemplateOptions>,
    RemoteOptions,
    Pick<Spec, 'startTime' | 'drainTime' | 'rateLimit' | 'callerRateLimit' | 'tokenRateLimit' | 'callerTokenRateLimit'>,
    NonNullable<Spec['scale']> {
  profile?: string;
  removeProfile?: string[];
  engine?: string;
  priority?: number;
  weight?: number;
  port?: number;
  health?: string;
  weights?: Pick<WeightSource, 'url' | 'huggingFace' | 'revision' | 'volume' | 'path'>;
  sha256?: string;
  weightsFile?: string[];
  weightsToken?: WeightSource['token'];
  external?: string;
  peer?: string;
  remoteModel?: string;
  alias?: string[];
  fallback?: string[];
  az?: string[];
  callWait?: string;
  callTimeout?: string;
  streamUsage?: boolean;
  unset?: string[];
}

function isGiven(fields: object): boolean {
  return Object.values(fields).some((value) => value !== undefined);
}

function ifGiven<Given extends object>(fields: Given): Given | undefined {
  return isGiven(fields) ? fields : undefined;
}

/** The fields to unset: the model's own, and a profile's. Both have weights: `meansProfile` says whose are meant. */
function sortUnset(fields: readonly string[], meansProfile: boolean): { own: string[]; ofProfile: string[] } {
  const { shape } = modelKind.spec;
  const inner = { scale: shape.scale.unwrap().shape, external: shape.external.unwrap().shape };
  const own = fields.filter((field) => isField(field, shape, inner) && !(meansProfile && field === 'weights'));
  const ofProfile = fields.filter((field) => !own.includes(field));
  const unknown = ofProfile.find((field) => !isField(field, profileSchema.shape));
  if (unknown !== undefined)
    throw invalidField('--unset', `neither a model's spec nor a profile has a field ${quote(unknown)}`);
  return { own, ofProfile };
}

/** The options change the first source, which the engine loads. */
function editedWeights(old: readonly WeightSource[] | undefined, options: ModelOptions): object[] | undefined {
  const { weights: place, sha256, weightsFile: files, weightsToken: token } = options;
  if (!isGiven({ place, sha256, files, token })) return undefined;
  const [first, ...others] = old ?? [];
  if (!place && !first) throw invalidField('--weights', 'must be given, since there are no weights to change');
  if (place?.url && place.url !== first?.url && !sha256) throw invalidField('--sha256', 'must be given with a new URL');
  if (place?.url && first?.url && first.token && !token && new URL(place.url).origin !== new URL(first.url).origin)
    throw invalidField('--weights-token', 'the present one is for another server: give one, or --unset weights');
  const isAlike = !place || (['url', 'huggingFace', 'volume'] as const).some((way) => place[way] && first?.[way]);
  const kept = isAlike ? { ...first, ...(place && { revision: undefined, path: undefined }) } : {};
  return [merged(kept, { ...place, sha256, files, token }), ...others];
}

/** The profile that the options are for, unless it is a new one. */
function chosenProfile(profiles: readonly Profile[], name: string | undefined): Profile | undefined {
  if (name !== undefined) return profiles.find((profile) => profileName(profile) === name);
  if (profiles.length > 1)
    throw invalidField('--profile', `must say which one to change: ${listSome(profiles.map(profileName), 8)}`);
  return profiles[0];
}

function keptProfiles(profiles: Spec['profiles'], { removeProfile = [], profile }: ModelOptions): Spec['profiles'] {
  if (profile !== undefined && removeProfile.includes(profile))
    throw invalidField('--remove-profile', 'must not name the same profile as --profile');
  const kept = profiles?.filter((each) => !removeProfile.includes(profileName(each)));
  if (kept?.length === 0 && profile === undefined)
    throw invalidField('--remove-profile', 'would leave no profile: add another with --profile');
  return kept;
}

function editedHosting(
  old: Pick<Spec, 'profiles' | 'weights'>,
  options: ModelOptions,
  args: string[],
  unset: string[],
): Fields {
  const { profiles = [] } = old;
  const { profile: name, engine, image, flavor, port, health: healthPath, priority, weight } = options;
  const { command, ...template } = templateOf({ ...options, image: '', flavor: '' }, args);
  const model = profiles.length > 0 || engine ? options.remoteModel : undefined;
  const given = { engine, ...template, image, flavor, args: command, port, healthPath, model, priority, weight };
  const soleOwn =
    unset.length === 0 && profiles.length === 1 && profiles[0]?.weights && editedWeights(profiles[0].weights, options);
  if (name === undefined && !isGiven(given) && unset.length === 0 && !soleOwn)
    return { profiles: old.profiles, weights: editedWeights(old.weights, options) };

  const chosen = chosenProfile(profiles, name);
  const missing = Object.entries({ engine, image, flavor }).filter(([, value]) => !chosen && value === undefined);
  if (missing.length > 0)
    throw invalidField(missing.map(([field]) => `--${field}`).join(', '), 'must be given for a new profile');
  // The model's weights are those of its other profiles too.
  const hasOwnWeights = chosen?.weights !== undefined || profiles.some((profile) => profile !== chosen);
  const weights = editedWeights(unset.includes('weights') ? [] : (chosen?.weights ?? old.weights), options);
  const edited = merged(unset.reduce(without, { ...chosen }), {
    ...given,
    name: name === (flavor ?? chosen?.flavor) ? undefined : name,
    secrets: mergedSecrets(unset.includes('secrets') ? [] : chosen?.secrets, given.secrets),
    weights: hasOwnWeights ? weights : undefined,
  });
  return {
    profiles: chosen ? profiles.map((profile) => (profile === chosen ? edited : profile)) : [...profiles, edited],
    weights: hasOwnWeights ? undefined : weights,
  };
}

function editedRemote(old: Pick<Spec, 'external' | 'peer'>, options: ModelOptions, id: string): Fields {
  const { external: url, peer: name, remoteModel: model, keyFile, keySecret, ca, unset = [] } = options;
  const isExternal = url !== undefined || old.external !== undefined;
  if (!isExternal && isGiven({ keyFile, keySecret, ca }))
    throw invalidField('--key-file, --key-secret, --ca', 'are only for a model with --external');
  const access = unset
    .filter((field) => field.startsWith('external.'))
    .reduce(without, { external: old.external }).external;
  if (url && old.external) requireKeyFor([url], [old.external.url], Object(access), options);
  return {
    external: isExternal ? { ...merged(Object(access), { url, model }), ...accessFields(options) } : undefined,
    peer: name || old.peer ? merged({ model: id, ...old.peer }, { name, model }) : undefined,
  };
}

/** Maps are changed key by key, and secrets target by target. Any other list is replaced. `id` is PROJECT/NAME. */
export function modelToDeploy(id: string, old: Spec | undefined, options: ModelOptions, args: string[]): Spec {
  const profiles = keptProfiles(options.unset?.includes('profiles') ? undefined : old?.profiles, options);
  const soleHasWeights = profiles?.length === 1 && profiles[0]?.weights !== undefined;
  const unset = sortUnset(options.unset ?? [], options.profile !== undefined || soleHasWeights);
  const left = <Field extends keyof Spec>(field: Field): Spec[Field] | undefined =>
    unset.own.includes(field) ? undefined : old?.[field];
  if (options.engine === 'comfyui' && !left('comfyui'))
    throw invalidField(
      '--engine',
      'comfyui needs a workflow: make the model with "weft apply", as in examples/comfyui.yaml',
    );
  const { min, max, concurrency, idle, startTime, drainTime } = options;
  const { rateLimit, callerRateLimit, tokenRateLimit, callerTokenRateLimit } = options;
  const spec = {
    ...merged(unset.own.reduce(without, { ...old }), {
      ...editedHosting({ profiles, weights: left('weights') }, options, args, unset.ofProfile),
      ...{ startTime, drainTime, rateLimit, callerRateLimit, tokenRateLimit, callerTokenRateLimit },
      aliases: options.alias,
      fallbacks: options.fallback,
      azs: options.az,
      wait: options.callWait,
      timeout: options.callTimeout,
      streamUsage: options.streamUsage,
      scale: ifGiven({ min, max, concurrency, idle }),
    }),
    ...editedRemote({ external: left('external'), peer: left('peer') }, options, id),
  };
  const ways = Object.entries(spec).filter(
    ([field, value]) => value && ['profiles', 'external', 'peer'].includes(field),
  );
  if (ways.length === 0) throw invalidField('--engine, --external or --peer', 'must be given for a new model');
  if (ways.length > 1)
    throw invalidField(
      '--unset',
      `a model has only one of ${ways.map(([field]) => field).join(' and ')}: remove the other`,
    );
  return specOf(modelKind.spec, spec);
}
