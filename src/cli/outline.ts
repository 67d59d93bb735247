// The top of the command tree. The whole tree needs every kind's schema, which takes several times as long to load as
// Node takes to start, so the build writes down what the first page of help shows of it.

import { readFileSync, writeFileSync } from 'node:fs';
import { Command, Option } from 'commander';
import { plain } from '../resources/plain-text.js';
import { version } from '../runtime/version.js';
import { withExamples } from './arguments.js';
import { WeftCommand } from './weft-command.js';

interface Heading {
  term: string;
  description: string;
  group: string;
}

const FILE = new URL('./outline.json', import.meta.url);

/** `weft` and its own options, with no commands. */
export function rootCommand(): Command {
  const program = new WeftCommand('weft')
    .description('Run microVMs on the GPU hosts of three data centres')
    .version(version)
    .addOption(
      new Option('-o, --output <format>', 'how to print data').choices(['table', 'json', 'yaml']).default('table'),
    )
    .option('--project <name>', 'the project (default: WEFT_PROJECT, the config file, or "default")')
    .configureHelp({ showGlobalOptions: true })
    .configureOutput({ outputError: (text, write) => write(plain(text)) })
    .showHelpAfterError('(add --help for usage)')
    .exitOverride();
  return withExamples(
    program,
    'weft dev',
    'weft microvm run job --image busybox --flavor tiny --wait -- uname -a',
    'weft microvm ls -o json',
  );
}

export function writeOutline(program: Command): void {
  const help = program.createHelp();
  const headings = program.commands.map(
    (command): Heading => ({
      term: help.subcommandTerm(command),
      description: help.subcommandDescription(command),
      group: command.helpGroup(),
    }),
  );
  writeFileSync(FILE, JSON.stringify(headings));
}

export function needsOnlyOutline([first = '--help', ...others]: readonly string[]): boolean {
  return others.length === 0 && ['--help', '-h', 'help', '--version', '-V'].includes(first);
}

/** It prints the same help as the whole program, at any width, but can run no command. */
export function outlinedProgram(): Command {
  const headings: Heading[] = JSON.parse(readFileSync(FILE, 'utf8'));
  const program = rootCommand();
  for (const { term, description, group } of headings)
    program.addCommand(new Command(term).description(description).helpGroup(group));
  return program;
}
