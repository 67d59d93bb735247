import { describe, expect, it } from 'vitest';
import { buildProgram } from '../src/cli/program.js';

function withChildren(command, path) {
  return [{ command, path }, ...command.commands.flatMap((each) => withChildren(each, `${path} ${each.name()}`))];
}

function helpOf(command) {
  let text = '';
  command.configureOutput({ writeOut: (more) => (text += more) }).outputHelp();
  return text;
}

const all = withChildren(buildProgram(), 'weft');

describe("the CLI's help", () => {
  it('describes every command, argument and option', () => {
    const undescribed = all.flatMap(({ command, path }) => [
      ...(command.description() ? [] : [path]),
      ...[...command.registeredArguments, ...command.options]
        .filter(({ description }) => !description)
        .map((each) => `${path} ${each.name()}`),
    ]);
    expect(undescribed).toEqual([]);
  });

  it('has an example of every command that does something', () => {
    const lacking = all.filter(
      ({ command, path }) => command.commands.length === 0 && !helpOf(command).split('Examples:')[1]?.includes(path),
    );
    expect(lacking.map(({ path }) => path)).toEqual([]);
  });

  it('gives an option the same short form wherever it has the same use', () => {
    const forms = (long) =>
      new Set(
        all.flatMap(({ command }) => command.options.filter((each) => each.long === long).map(({ short }) => short)),
      );
    for (const long of ['--tail', '--follow', '--label', '--all-projects', '--env', '--port', '--file'])
      expect(forms(long).size, long).toBe(1);
  });
});
