import { Argument, type Command } from 'commander';
import { z } from 'zod';
import { lazily, parsedBy, withExamples } from '../arguments.js';

const account = () => import('../commands/account.js');

export function addAccountCommands(program: Command): void {
  withExamples(program.command('login'), 'weft login --server https://api.weft.internal:7443 --ca ca.pem', 'weft login')
    .description('Sign in through a browser, on this machine or another')
    .option(
      '--server <url>',
      'the URL of a gateway; it is saved for later commands',
      parsedBy(z.url({ protocol: /^https$/, error: 'must be an https URL' })),
    )
    .option('--ca <file>', "the CA of the gateway's certificate, in PEM")
    .action(lazily(async () => (await account()).login));
  withExamples(program.command('logout'), 'weft logout')
    .description('Forget your sign-in, and revoke it if the issuer can')
    .action(lazily(async () => (await account()).logout));
  withExamples(program.command('whoami'), 'weft whoami')
    .description('Show who you are, and your roles')
    .action(lazily(async () => (await account()).whoami));
  withExamples(
    program.command('token'),
    'curl --cacert ca.pem -H "Authorization: Bearer $(weft token)" https://127.0.0.1:7443/api/v1/flavors',
  )
    .description('Print a bearer token, refreshed if need be')
    .action(lazily(async () => (await account()).token));
  withExamples(program.command('console'), 'weft console', 'weft console --no-open')
    .description('Open the web console in a browser')
    .option('--no-open', 'only print its address')
    .action(lazily(async () => (await import('../commands/console.js')).openConsole));
  withExamples(program.command('completion'), 'source <(weft completion bash)')
    .description('Print a completion script for your shell')
    .addArgument(new Argument('[shell]', 'the shell to complete in').choices(['bash', 'zsh']).default('bash'))
    .action(lazily(async () => (await import('../commands/completion.js')).completion.bind(undefined, program)));
}
