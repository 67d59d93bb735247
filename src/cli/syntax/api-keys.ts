import { type Command, Option } from 'commander';
import { keyRoles } from '../../resources/api-key.js';
import { nameSchema } from '../../resources/names.js';
import { duration } from '../../resources/quantity.js';
import { lazily, parsedBy, repeated, withExamples } from '../arguments.js';
import { labelOption } from './options.js';

export function addApiKey(apiKey: Command): void {
  apiKey.commands
    .find((command) => command.name() === 'rm')
    ?.alias('revoke')
    .description('Revoke API keys');
  withExamples(
    apiKey.command('create'),
    'weft api-key create shop --function hello --ttl 30d > shop.key',
    'weft api-key create bot --model qwen > bot.key',
    'weft api-key create ci --role member',
  )
    .description('Make an API key, and print it this once')
    .argument('<name>', 'a name for the key')
    .addOption(
      new Option('--role <role>', 'what it may do; an invoker only calls functions and models')
        .choices(keyRoles)
        .default('invoker'),
    )
    .option(
      '--function <name>',
      'the only function that an invoker may call (repeatable)',
      repeated(parsedBy(nameSchema)),
    )
    .option('--model <name>', 'the only model that an invoker may call (repeatable)', repeated(parsedBy(nameSchema)))
    .option(
      '--ttl <duration>',
      'how long it is good for (default: until it is revoked)',
      parsedBy(duration('1s', '3650d')),
    )
    .addOption(labelOption())
    .action(lazily(async () => (await import('../commands/api-keys.js')).create));
}
