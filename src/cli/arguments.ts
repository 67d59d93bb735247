import { type Command, InvalidArgumentError } from 'commander';
import type { z } from 'zod';

/** A parser for an option's value. A bad one is a usage error that names the option. */
export function parsedBy<Value>(schema: z.ZodType<Value>): (text: string) => Value {
  return (text) => {
    const result = schema.safeParse(text);
    if (result.success) return result.data;
    throw new InvalidArgumentError(result.error.issues[0]?.message ?? '');
  };
}

export function nonEmpty(text: string): string {
  if (text === '') throw new InvalidArgumentError('must not be empty');
  return text;
}

export function wholeNumber(min: number, max: number): (text: string) => number {
  return (text) => {
    if (/^\d+$/.test(text) && Number(text) >= min && Number(text) <= max) return Number(text);
    throw new InvalidArgumentError(`must be a whole number from ${min} to ${max}`);
  };
}

/** For an option that may be given many times. */
export function repeated<Value>(parse: (text: string) => Value): (text: string, earlier?: Value[]) => Value[] {
  return (text, earlier = []) => [...earlier, parse(text)];
}

export function keyValue(text: string, earlier: Record<string, string> = {}): Record<string, string> {
  const at = text.indexOf('=');
  if (at < 1) throw new InvalidArgumentError('must be KEY=VALUE');
  return { ...earlier, [text.slice(0, at)]: text.slice(at + 1) };
}

export function withExamples(command: Command, ...examples: string[]): Command {
  return command.addHelpText('after', `\nExamples:\n${examples.map((example) => `  ${example}`).join('\n')}`);
}

/** An action that loads its code only when it runs. That code gets the options, global ones too, then the arguments. */
export function lazily<Options, Arguments extends unknown[]>(
  load: () => Promise<(options: Options, ...args: Arguments) => Promise<void>>,
): (this: Command) => Promise<void> {
  return async function (this: Command) {
    await Reflect.apply(await load(), undefined, [this.optsWithGlobals(), ...this.processedArgs]);
  };
}
