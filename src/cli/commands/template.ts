import type { z } from 'zod';
import type { Template } from '../../resources/template.js';
import { validate } from '../../resources/validation.js';

/** What `withTemplate` in syntax/template.ts parses. */
export interface TemplateOptions {
  image: string;
  flavor: string;
  env?: Record<string, string>;
  entrypoint?: string;
  user?: string;
  workdir?: string;
  pullSecret?: string;
  secret?: Template['secrets'];
  stopGrace?: string;
  hostSelector?: Record<string, string>;
}

export function templateOf<Options extends Partial<TemplateOptions>>(
  options: Options,
  command: string[],
): Omit<Template, 'image' | 'flavor'> & Pick<Options, 'image' | 'flavor'> {
  const { image, flavor, env, entrypoint, user, workdir, pullSecret, secret, stopGrace, hostSelector } = options;
  return {
    ...{ image, flavor, env, user, workdir, pullSecret, secrets: secret, stopGrace, hostSelector },
    entrypoint: entrypoint === undefined ? undefined : [entrypoint].filter(Boolean),
    command: command.length > 0 ? command : undefined,
  };
}

/** Checks it, and leaves out what is undefined, so that it compares equal to a stored spec. */
export function specOf<Spec extends z.ZodType>(schema: Spec, wanted: object): z.output<Spec> {
  return validate(schema, JSON.parse(JSON.stringify(wanted)));
}
