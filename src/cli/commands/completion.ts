import type { Command } from 'commander';

function cases(command: Command, path: string, inherited: readonly string[]): string[] {
  const flags = [...new Set([...command.options.flatMap(({ long }) => long ?? []), ...inherited])];
  const words = [...command.commands.map((each) => each.name()), ...flags];
  return [
    `    '${path}') words='${words.join(' ')}' ;;`,
    ...command.commands.flatMap((each) => cases(each, `${path} ${each.name()}`, flags)),
  ];
}

export async function completion(program: Command, _options: unknown, shell: string): Promise<void> {
  const script = [
    ...(shell === 'zsh' ? ['autoload -U +X bashcompinit && bashcompinit'] : []),
    '_weft_words() {',
    '  case $1 in',
    ...cases(program, 'weft', ['--help']),
    '    *) return 1 ;;',
    '  esac',
    '}',
    '_weft() {',
    '  local at=weft words index',
    '  _weft_words weft',
    '  for ((index = 1; index < COMP_CWORD; index++)); do',
    `    _weft_words "$at \${COMP_WORDS[index]}" && at="$at \${COMP_WORDS[index]}"`,
    '  done',
    `  COMPREPLY=($(compgen -W "$words" -- "\${COMP_WORDS[COMP_CWORD]}"))`,
    '}',
    'complete -o default -F _weft weft',
  ];
  console.log(script.join('\n'));
}
