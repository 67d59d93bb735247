// docs/cli.md, from the same declarations as `--help`.
import { GENERATED, page, table } from './markdown.js';

const nameOf = (command) => (command.parent ? `${nameOf(command.parent)} ${command.name()}` : command.name());
const shown = (command) =>
  command
    .createHelp()
    .visibleCommands(command)
    .filter((each) => each.name() !== 'help');
const plain = (text) => text.replace(/[\\*_<[]/g, '\\$&');

function parameters(command) {
  const help = command.createHelp();
  const rows = [
    ...help.visibleArguments(command).map((each) => [each.name(), help.argumentDescription(each)]),
    ...command.options
      .filter(({ hidden }) => !hidden)
      .map((each) => [each.flags, help.optionDescription(each) + (each.mandatory ? ' (required)' : '')]),
  ].filter(([, meaning]) => meaning);
  return (
    rows.length > 0 &&
    table(
      ['Parameter', 'Meaning'],
      rows.map(([term, meaning]) => [`\`${term}\``, plain(meaning)]),
    )
  );
}

/** Commander keeps the text that follows the options only in a listener. */
function closingText(command) {
  let text = '';
  command.emit('afterHelp', { command, write: (more) => (text += more) });
  const [notes, examples] = text.split('Examples:\n');
  return [
    notes.trim() && `\`\`\`\n${notes.trim()}\n\`\`\``,
    examples && `\`\`\`sh\n${examples.replace(/^ {2}/gm, '').trim()}\n\`\`\``,
  ];
}

function section(command, heading) {
  const aliases = command.aliases().map((alias) => `\`${alias}\``);
  const usage = command.usage().replace(command.options.length === 0 ? '[options]' : '', '');
  return [
    `${heading} ${nameOf(command)}`,
    `${plain(command.description())}.${aliases.length > 0 ? ` Also ${aliases.join(', ')}.` : ''}`,
    shown(command).length === 0 && `    ${nameOf(command)} ${usage.trim()}`.trimEnd(),
    parameters(command),
    closingText(command),
    shown(command).map((each) => section(each, '###')),
  ];
}

export function cliReference(program) {
  const groups = new Map();
  for (const command of shown(program))
    groups.set(command.helpGroup(), [
      ...(groups.get(command.helpGroup()) ?? []),
      `[${command.name()}](#weft-${command.name()})`,
    ]);
  return page(
    '# CLI reference',
    GENERATED,
    'Every command, as its `--help` has it. [The command line](command-line.md) covers signing in, the environment and exit codes.',
    [...groups].map(([group, links]) => `- ${group} ${links.join(', ')}`).join('\n'),
    'All commands take these:',
    parameters(program),
    shown(program).map((command) => section(command, '##')),
  );
}
