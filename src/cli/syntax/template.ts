// The options that describe a guest, for microVMs, functions and tasks alike.

import { type Command, InvalidArgumentError, Option } from 'commander';
import { duration } from '../../resources/quantity.js';
import { DEFAULT_STOP_GRACE } from '../../resources/template.js';
import { keyValue, parsedBy, repeated } from '../arguments.js';

function secretUse(text: string): object {
  const [, target, name, key] = /^(.+)=([^=/]+)\/([^=/]+)$/s.exec(text) ?? [];
  if (!target) throw new InvalidArgumentError('must be VARIABLE=SECRET/KEY, or /PATH=SECRET/KEY for a file');
  return { name, key, [target.startsWith('/') ? 'file' : 'env']: target };
}

function volumeUse(text: string): object {
  const [, name, path, mode] = /^([^:]+):(\/[^:]*)(?::(ro|rw))?$/.exec(text) ?? [];
  if (!name) throw new InvalidArgumentError('must be VOLUME:/PATH, or VOLUME:/PATH:ro');
  return { name, path, readOnly: mode === 'ro' || undefined };
}

export function volumeOption(): Option {
  return new Option('-v, --volume <volume:path>', 'mount a volume; add :ro to only read it (repeatable)').argParser(
    repeated(volumeUse),
  );
}

/** `templateOf` in commands/template.ts reads them. */
export function withTemplate(command: Command): Command {
  return command
    .requiredOption(
      '--image <image>',
      'what to run: a registry reference such as nginx:1.27, an imported image, or busybox',
    )
    .requiredOption('--flavor <flavor>', 'the size of the guest: see "weft flavor ls"')
    .option('-e, --env <key=value>', 'set an environment variable (repeatable)', keyValue)
    .option('--entrypoint <program>', "run this in place of the image's entrypoint and cmd; may be empty")
    .option('-u, --user <user>', "who runs it, as USER or USER:GROUP (default: the image's)")
    .option('-w, --workdir <path>', "the folder to run in (default: the image's)")
    .option('--pull-secret <secret>', 'a secret with the username and password for the registry')
    .option(
      '--secret <target=secret/key>',
      'give it a key of a secret as a VARIABLE, or as a file at /PATH (repeatable)',
      repeated(secretUse),
    )
    .option(
      '--stop-grace <duration>',
      `the time between SIGTERM and the kill (default: ${DEFAULT_STOP_GRACE})`,
      parsedBy(duration('0s', '1h')),
    )
    .option('--host-selector <key=value>', 'only hosts with this label (repeatable)', keyValue);
}

/** After `withTemplate`. `chartOf` in commands/charts.ts reads them. */
export function withChart(command: Command): Command {
  for (const option of command.options) option.makeOptionMandatory(false);
  return command
    .addOption(
      new Option(
        '--chart <chart>',
        'in place of an image: a Helm chart, as an archive, a folder or oci://HOST/NAME:VERSION',
      ).conflicts('image'),
    )
    .option('--values <file>', "a YAML file of the chart's values (repeatable)", repeated(String))
    .option(
      '--set <key=value>',
      'set a value of the chart, such as image.tag=2; true, false, null and whole numbers are not text (repeatable)',
      keyValue,
    )
    .option('--set-string <key=value>', 'set a value of the chart that is text (repeatable)', keyValue);
}
