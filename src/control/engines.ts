// How each engine is started. A new one is an entry here, and its name in resources/model.ts.

import type { Engine } from '../resources/engine.js';
import { invalidField } from '../resources/errors.js';
import { type PinnedWeights, weightFolders } from '../resources/weights.js';
import { comfyUiLaunch } from './comfyui.js';
import type { EngineLaunch, HostedProfile } from './hosting.js';
import { guestPathOf } from './weights.js';

interface Setting extends HostedProfile {
  /** The name that it is to serve the model under. */
  model: string;
  /** The profile's field, for errors. */
  at: string;
}

interface EngineRules {
  launch(setting: Setting): EngineLaunch;
  /** Options that would shut the gateway out, each with what to do instead. */
  reserved?: Record<string, string>;
  /** The option that takes the number of GPUs, and those with which a profile shares them out by itself. */
  gpus?: { option: string; unless: string[] };
}

const OWN_KEY = 'each replica gets a key of its own';
const OWN_ADDRESS = "its host calls it on the replica's address, in plain HTTP";
const reserved = {
  '--api-key': OWN_KEY,
  '--port': "use the profile's port",
  '--host': OWN_ADDRESS,
};

function firstWeights({ weights: [first], profile, at }: Setting): PinnedWeights {
  if (!first) throw invalidField(profile.weights ? `${at}.weights` : 'spec.weights', `${profile.engine} needs weights`);
  return first;
}

/** Given the first part of a split file, llama.cpp finds the others beside it. */
function ggufOf(setting: Setting): string {
  const weights = firstWeights(setting);
  const { source, files } = weights;
  if (source.url || source.path) return guestPathOf(weights);
  const isModel = (path: string): boolean =>
    /\.gguf$/i.test(path) && !/mmproj[^/]*$/i.test(path) && !/-(?!00001)\d{5}-of-\d{5}\.gguf$/i.test(path);
  const [first] = files
    .map(({ path }) => path)
    .filter(isModel)
    .sort();
  if (first) return `${weightFolders.fetched}/${first}`;
  const field = `${setting.profile.weights ? setting.at : 'spec'}.weights[0]`;
  throw source.volume
    ? invalidField(`${field}.path`, 'must name the GGUF file for llama.cpp, as in --weights volume:NAME/model.gguf')
    : invalidField(field, 'has no .gguf file for llama.cpp, or lacks the first part of a split one');
}

const rules: Record<Engine, EngineRules> = {
  vllm: {
    reserved: {
      ...reserved,
      '--served-model-name': "use the model's aliases, or the profile's model",
      '--model': 'it loads the first entry of weights',
      '--uds': OWN_ADDRESS,
      '--ssl-keyfile': OWN_ADDRESS,
      '--ssl-certfile': OWN_ADDRESS,
    },
    gpus: {
      option: '--tensor-parallel-size',
      unless: [
        '--tensor-parallel-size',
        '-tp',
        '--pipeline-parallel-size',
        '-pp',
        '--data-parallel-size',
        '-dp',
        '--config',
      ],
    },
    launch: (setting) => {
      const { port = 8000, args = [], entrypoint = ['vllm', 'serve'] } = setting.profile;
      const own = ['--host', '0.0.0.0', '--port', String(port), `--served-model-name=${setting.model}`];
      return {
        // That of the official image has changed between releases, and the older one takes no model in this place.
        entrypoint,
        command: [guestPathOf(firstWeights(setting)), ...own, ...args],
        env: { HF_HUB_OFFLINE: '1', VLLM_NO_USAGE_STATS: '1' },
        port,
        healthPath: '/health',
        keyVariable: 'VLLM_API_KEY',
      };
    },
  },
  // It uses every GPU by itself. Its slots do not follow `concurrency`, which must change without a restart.
  'llama.cpp': {
    reserved: { ...reserved, '--api-key-file': OWN_KEY, '--ssl-key-file': OWN_ADDRESS, '--ssl-cert-file': OWN_ADDRESS },
    launch: (setting) => {
      const { port = 8080, args = [] } = setting.profile;
      const own = ['--host', '0.0.0.0', '--port', String(port), '--alias', setting.model];
      return {
        command: ['--model', ggufOf(setting), ...own, ...args],
        // As variables, which a release that does not know them ignores. Older ones have no tool calls without Jinja.
        env: { LLAMA_ARG_OFFLINE: '1', LLAMA_ARG_JINJA: '1', NO_COLOR: '1' },
        port,
        healthPath: '/health',
        keyVariable: 'LLAMA_API_KEY',
      };
    },
  },
  openai: {
    launch: ({ profile: { port = 8000, args = [] }, weights: [first], model }) => ({
      command: args,
      env: {
        PORT: String(port),
        WEFT_MODEL: model,
        ...(first && { WEFT_WEIGHTS: guestPathOf(first) }),
        HF_HUB_OFFLINE: '1',
      },
      port,
      keyVariable: 'WEFT_ENGINE_KEY',
    }),
  },
  comfyui: { launch: comfyUiLaunch },
};

/** Throws if the profile cannot work with its engine. */
export function engineLaunch(setting: Setting): EngineLaunch & { gpusOption: string | undefined } {
  const { profile, at } = setting;
  const { launch, reserved = {}, gpus } = rules[profile.engine];
  // Both engines read "_" in an option as "-".
  const options = (profile.args ?? []).map((arg) => arg.replace(/=.*/s, '').replaceAll('_', '-'));
  for (const [option, advice] of Object.entries(reserved))
    if (options.includes(option))
      throw invalidField(`${at}.args[${options.indexOf(option)}]`, `${option} is not for a profile to set: ${advice}`);
  const launched = launch(setting);
  const { keyVariable: key } = launched;
  const taken = `${key} is not for a profile to set: ${OWN_KEY}`;
  if (key && profile.env?.[key] !== undefined) throw invalidField(`${at}.env`, taken);
  if (key && profile.secrets?.some(({ env }) => env === key)) throw invalidField(`${at}.secrets`, taken);
  return {
    ...launched,
    healthPath: profile.healthPath ?? launched.healthPath,
    gpusOption: gpus?.unless.some((option) => options.includes(option)) ? undefined : gpus?.option,
  };
}
