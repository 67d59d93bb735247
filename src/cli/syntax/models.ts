import { type Command, InvalidArgumentError, Option } from 'commander';
import { engines } from '../../resources/engine.js';
import { aliasSchema, modelDefaults } from '../../resources/model.js';
import { keySchema, nameSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { tokenRateSchema } from '../../resources/rate.js';
import { remoteModelSchema, remoteUrlSchema } from '../../resources/remote.js';
import { downloadFields } from '../../resources/weights.js';
import { lazily, nonEmpty, parsedBy, repeated, wholeNumber, withExamples } from '../arguments.js';
import { labelOption, withWait } from './options.js';
import { neededOnlyFor, withPool, withReplicaLogs } from './pools.js';
import { withTemplate } from './template.js';

const models = () => import('../commands/models.js');

function weightsPlace(text: string): object {
  const [, huggingFace, revision] = /^hf:\/\/([^@/]+\/[^@/]+)(?:@(.+))?$/.exec(text) ?? [];
  if (huggingFace) return { huggingFace, revision };
  const [, volume, path] = /^volume:([^/]+)(?:\/(.+))?$/.exec(text) ?? [];
  if (volume) return { volume, path };
  if (/^https?:/.test(text)) return { url: parsedBy(downloadFields.url)(text) };
  throw new InvalidArgumentError('must be an https URL, hf://ORG/REPO[@REVISION] or volume:NAME[/PATH]');
}

/** Commander's own message would repeat the value, which may be the key itself, given by mistake. */
function secretOption(command: Command, flags: string, description: string, pattern: RegExp, form: string): Option {
  const option = new Option(flags, description);
  return option.argParser((text): object => {
    const groups = pattern.exec(text)?.groups;
    return groups ? { ...groups } : command.error(`error: ${option.long} must name a key of a secret, as ${form}`);
  });
}

function withRemoteAccess(command: Command): Command {
  const pattern = /^(?:(?<project>[^/]+)\/)?(?<name>[^/]+)\/(?<key>[^/]+)$/;
  return command
    .option('--key-file <name>', "the API key, as a file in each agent's key folder", parsedBy(keySchema))
    .addOption(
      secretOption(
        command,
        '--key-secret <[project/]secret/key>',
        'the API key, as a secret',
        pattern,
        '[PROJECT/]SECRET/KEY',
      ).conflicts('keyFile'),
    )
    .option('--ca <file>', "the CA of the server's certificate, in PEM", nonEmpty);
}

function addDeploy(noun: Command): void {
  const deploy = withExamples(
    noun.command('deploy'),
    'weft model deploy qwen --engine vllm --image vllm/vllm-openai:v0.11.0 --flavor ai-h200 --weights hf://Qwen/Qwen3-8B',
    'weft model deploy qwen --min 1 --wait -- --max-model-len 32768',
    'weft model deploy big --external https://llm.example.com/v1 --remote-model big-2 --key-file big.key',
    'weft model deploy far --peer lab --remote-model research/qwen',
  )
    .usage('<name> [options] [-- args...]')
    .description('Create a model, or change the fields given')
    .argument('<name>', 'the model')
    .argument('[args...]', "after --, the engine's arguments");
  withWait(deploy, '--min replicas are ready, and fail if they do not come up', modelDefaults.startTime)
    .option('--alias <alias>', 'another name that callers may use (repeatable)', repeated(parsedBy(aliasSchema)))
    .option(
      '--fallback <model>',
      'a model that answers if this one cannot (repeatable)',
      repeated(parsedBy(nameSchema)),
    )
    .option('--remote-model <name>', 'its name at the engine, the provider or the peer', parsedBy(remoteModelSchema))
    .option('--stream-usage', "ask the server for each stream's tokens (the default)")
    .option('--no-stream-usage', 'estimate the tokens, for a server that refuses stream_options')
    .option(
      '--unset <field>',
      'remove a field of the spec or the profile, such as fallbacks, scale.max or args (repeatable)',
      repeated(nonEmpty),
    )
    .addOption(labelOption());
  deploy
    .optionsGroup('Its profile:')
    .option(
      '--profile <name>',
      'which profile to change, if there are several; a new name adds one',
      parsedBy(nameSchema),
    )
    .option('--remove-profile <name>', 'remove this profile (repeatable)', repeated(parsedBy(nameSchema)))
    .addOption(
      new Option(
        '--engine <engine>',
        'what serves it; openai is any server with that API, and a new comfyui model needs "weft apply"',
      )
        .choices(engines)
        .makeOptionMandatory(),
    );
  neededOnlyFor(withTemplate(deploy), 'a new profile');
  deploy
    .option('-p, --port <port>', "where the engine listens (default: the engine's usual one)", wholeNumber(1, 65_535))
    .option('--health <path>', "a replica is healthy once a GET of this answers 2xx (default: the engine's own)")
    .option(
      '--priority <number>',
      `calls go to the profile with the lowest that has a free slot (default: ${modelDefaults.priority})`,
      wholeNumber(0, 1000),
    )
    .option(
      '--weight <number>',
      `its share of the calls within its priority (default: ${modelDefaults.weight})`,
      wholeNumber(1, 1000),
    )
    .optionsGroup('Its weights:')
    .option(
      '--weights <source>',
      'where they come from: an https URL, hf://ORG/REPO[@REVISION] or volume:NAME[/PATH]',
      weightsPlace,
    )
    .option('--sha256 <hex>', "the checksum of the URL's file", parsedBy(downloadFields.sha256))
    .option('--weights-file <pattern>', 'only these files of the repository (repeatable)', repeated(nonEmpty))
    .addOption(
      secretOption(
        deploy,
        '--weights-token <secret/key>',
        'the secret with a bearer token for the download',
        /^(?<name>[^/]+)\/(?<key>[^/]+)$/,
        'SECRET/KEY',
      ),
    );
  withPool(deploy.optionsGroup('Replicas and limits:'), modelDefaults)
    .option(
      '--token-rate-limit <rates>',
      'limit the tokens of all callers together, such as 90000-M',
      parsedBy(tokenRateSchema),
    )
    .option('--caller-token-rate-limit <rates>', 'limit the tokens of each user or API key', parsedBy(tokenRateSchema))
    .option(
      '--call-wait <duration>',
      `how long a call may wait for a replica, before a 503 (default: ${modelDefaults.wait})`,
      parsedBy(duration('0s', '1h')),
    );
  deploy
    .optionsGroup('A model that runs elsewhere, for admins:')
    .addOption(
      new Option('--peer <peer>', 'a peer that has it: see "weft peer ls"')
        .argParser(parsedBy(nameSchema))
        .conflicts(['engine', 'external']),
    )
    .addOption(
      new Option('--external <url>', "the base URL of a provider's API")
        .argParser(parsedBy(remoteUrlSchema))
        .conflicts('engine'),
    );
  withRemoteAccess(deploy).action(lazily(async () => (await models()).deploy));
}

export function addModel(noun: Command): void {
  addDeploy(noun);
  withExamples(
    noun.command('chat'),
    "weft model chat qwen 'Why is the sky blue?'",
    "weft model chat qwen - --system 'Summarize this.' < report.txt",
  )
    .description('Ask a model one question, and print its answer as it comes')
    .argument('<name>', 'the model, an alias of it, or PROJECT/NAME')
    .argument('<prompt>', 'the question, or - for stdin')
    .option('--system <text>', 'a system message to put before the question')
    .option('--max-tokens <count>', 'the longest answer, in tokens', wholeNumber(1, 1e9))
    .option(
      '--timeout <duration>',
      'how long to wait until it answers or thinks',
      parsedBy(duration('1s', '7d')),
      modelDefaults.startTime,
    )
    .action(lazily(async () => (await models()).chat));
  withReplicaLogs(withExamples(noun.command('logs'), 'weft model logs qwen -f --tail 20'))
    .description("Print the output of a model's engines")
    .argument('<name>', 'the model')
    .action(lazily(async () => (await models()).logs));
}

export function addPeer(noun: Command): void {
  const set = withExamples(
    noun.command('set'),
    'weft peer set lab --server https://api.lab.example.com:7443 --key-file lab.key --ca lab-ca.pem',
  )
    .description('Create a peer, or change the fields given')
    .argument('<name>', 'the peer')
    .option(
      '--server <url>',
      'one of its gateways; a new peer needs it (repeatable)',
      repeated(parsedBy(remoteUrlSchema)),
    );
  withRemoteAccess(set)
    .option('--forward-tags', "tell it each call's Weft-Tags")
    .option('--no-forward-tags', 'keep the tags from it (the default)')
    .addOption(labelOption())
    .action(lazily(async () => (await import('../commands/peers.js')).setPeer));
}
