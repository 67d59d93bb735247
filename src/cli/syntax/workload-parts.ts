// The commands that write what microVMs name: images, the registries that they come from, secrets and volumes.
import type { Command } from 'commander';
import { size } from '../../resources/quantity.js';
import { keyValue, lazily, parsedBy, repeated, withExamples } from '../arguments.js';
import { labelOption } from './options.js';

const setRecords = () => import('../commands/set-records.js');

export function addImage(image: Command): void {
  withExamples(image.command('import'), 'docker save app:1 -o app.tar && weft image import app app.tar')
    .description('Import an OCI layout (a folder or a tar), or an archive from "docker save"')
    .argument('<name>', 'a name for the image')
    .argument('<path>', 'the folder or the archive, which may be gzipped')
    .action(lazily(async () => (await import('../commands/images.js')).importImage));
}

export function addChart(program: Command): void {
  const chart = program
    .command('chart')
    .alias('charts')
    .description('A Helm chart, which a function or a task can run');
  withExamples(chart.command('upload'), 'weft chart upload shop-1.2.0.tgz')
    .description('Upload a chart, and print the digest that a manifest gives as its chart')
    .argument('<path>', "the chart's archive or folder")
    .action(lazily(async () => (await import('../commands/charts.js')).upload));
}

export function addRegistry(registry: Command): void {
  withExamples(registry.command('set'), 'weft registry set corp --host registry.example.com:5000 --ca corp-ca.pem')
    .description('Allow a registry or a server of weights, or replace what is known of it')
    .argument('<name>', 'a name for the registry')
    .requiredOption('--host <host>', 'HOST or HOST:PORT, as image references or URLs write it')
    .option('--plain-http', 'reach it without TLS')
    .option('--ca <file>', 'the CA of its certificate, in PEM')
    .option(
      '--other-host <host>',
      'an internal token server or store that it sends clients to (repeatable)',
      repeated(String),
    )
    .addOption(labelOption())
    .action(lazily(async () => (await setRecords()).setRegistry));
}

export function addSecret(secret: Command): void {
  withExamples(
    secret.command('set'),
    'weft secret set ssh --from-file authorized_keys=$HOME/.ssh/id_ed25519.pub',
    'weft secret set pull --from-env username=REGISTRY_USER --from-file password=-',
  )
    .description(
      'Create a secret, or replace all its keys. No value is taken as an argument, where others could see it',
    )
    .argument('<name>', 'the secret')
    .option('--from-file <key=file>', 'take a key from a file, or from stdin with - (repeatable)', keyValue)
    .option('--from-env <key[=variable]>', 'take a key from an environment variable (repeatable)', repeated(String))
    .addOption(labelOption())
    .action(lazily(async () => (await import('../commands/secrets.js')).setSecret));
}

export function addVolume(volume: Command): void {
  withExamples(volume.command('set'), 'weft volume set home --size 100Gi')
    .alias('create')
    .description('Create a volume, or grow it')
    .argument('<name>', 'the volume')
    .option('--size <size>', 'its size, such as 100Gi; a new volume needs it', parsedBy(size('16Mi')))
    .addOption(labelOption())
    .action(lazily(async () => (await setRecords()).setVolume));
}
