import { z } from 'zod';
import { codeOf, messageOf, WeftError } from '../resources/errors.js';
import { tame } from './messages.js';

type Challenge = { scheme: 'basic' } | { scheme: 'bearer'; realm: URL; service: string | undefined };

/** Reads WWW-Authenticate. Nothing of it is passed on as it came: a second realm in it would lead past the relay. */
export function parseChallenge(header: string): Challenge | undefined {
  const bearer = /(?:^|,)\s*bearer\s(.*)/i.exec(header)?.[1];
  if (bearer === undefined) return /(?:^|,)\s*basic\b/i.test(header) ? { scheme: 'basic' } : undefined;
  const parameter = (name: string): string | undefined => {
    const match = new RegExp(`(?:^|[,\\s])${name}=(?:"([^"]*)"|([^\\s,"]+))`, 'i').exec(bearer);
    return match?.[1] ?? match?.[2];
  };
  const realm = parameter('realm') ?? '';
  return URL.canParse(realm) ? { scheme: 'bearer', realm: new URL(realm), service: parameter('service') } : undefined;
}

const errorBodySchema = z.object({ errors: z.array(z.object({ message: z.string() })) });

function reasonIn(body: string): string {
  try {
    return errorBodySchema.parse(JSON.parse(body)).errors[0]?.message ?? '';
  } catch {
    // An admin's registry may share its address with pages that tenants should not read.
    return '';
  }
}

interface Refusal {
  /** HOST/REPOSITORY. */
  image: string;
  status: number;
  body: string;
  hadCredentials: boolean;
  /** What the registry was told, and might repeat. */
  secrets: readonly string[];
}

export function refusalError({ image, status, body, hadCredentials, secrets }: Refusal): WeftError {
  const reason = tame(secrets.filter(Boolean).reduce((text, secret) => text.replaceAll(secret, '***'), reasonIn(body)));
  const said = `(${status}${reason && `: ${reason}`})`;
  if (status >= 500 || status === 408 || status === 429) {
    return new WeftError('registry_unreachable', `the registry cannot serve ${image} now ${said}: try again later`);
  }
  if (status === 401 || status === 403) {
    const advice = hadCredentials ? 'check the name and the pull secret' : 'check the name, or give a pull secret';
    return new WeftError('invalid', `access to ${image} is denied ${said}: ${advice}`);
  }
  const what = status === 404 ? 'was not found' : 'was refused by the registry';
  return new WeftError('invalid', `${image} ${what} ${said}: check the name, and the tag or digest`);
}

export function connectionError(host: string, error: unknown): WeftError {
  if (error instanceof WeftError) return error;
  const code = String(codeOf(error));
  if (/^ERR_SSL_(WRONG_VERSION|PACKET_LENGTH)/.test(code)) {
    return new WeftError(
      'invalid',
      `${host} does not speak HTTPS. An admin can allow plain HTTP: see weft registry set`,
    );
  }
  if (/SELF_SIGNED|UNABLE_TO_(VERIFY|GET_ISSUER)|CERT_ALTNAME/.test(code)) {
    const why = `the certificate of ${host} is not trusted (${code})`;
    return new WeftError('invalid', `${why}. An admin can add its CA: see weft registry set`);
  }
  return new WeftError('registry_unreachable', `cannot reach ${host}: ${tame(messageOf(error))}`);
}
