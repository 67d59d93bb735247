import { Command, type ErrorOptions, type ParseOptionsResult } from 'commander';

/** Commander looks for missing options before unknown ones, so by itself it would not name a mistyped one. */
export class WeftCommand extends Command {
  #unknown: string | undefined;

  override createCommand(name?: string): Command {
    return new WeftCommand(name);
  }

  override parseOptions(argv: string[]): ParseOptionsResult {
    const parsed = super.parseOptions(argv);
    this.#unknown = parsed.unknown[0];
    return parsed;
  }

  override error(message: string, options?: ErrorOptions): never {
    const isMistyped = options?.code === 'commander.missingMandatoryOptionValue' && this.#unknown !== undefined;
    const text = isMistyped
      ? message.replace('error:', () => `error: unknown option '${this.#unknown}', and`)
      : message;
    return super.error(text, options);
  }
}
