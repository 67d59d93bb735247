import { z } from 'zod';
import { WeftError } from '../resources/errors.js';
import { problemSchema } from '../resources/messages.js';

/** As the routes under /v1 answer. An engine's own may have a number for a code, or none. */
const openAiErrorSchema = z.object({
  error: z.object({ message: z.string(), code: z.string().catch('model_failed') }),
});

export function problemOf({ status, text }: { status: number; text: string }): WeftError {
  try {
    const body: unknown = JSON.parse(text);
    const { error } = openAiErrorSchema.safeParse(body).data ?? {};
    return new WeftError(
      error ? { title: '', status, code: error.code, detail: error.message } : problemSchema.parse(body),
    );
  } catch {
    return new WeftError({
      title: '',
      status,
      code: 'internal',
      detail: `the server answered ${status}, and not as a Weft gateway does`,
    });
  }
}
