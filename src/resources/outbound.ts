// How an appliance or a host reaches what is outside the cluster.
import { z } from 'zod';

function urlOf(protocols: readonly string[], example: string): z.ZodString {
  return z.string().refine((text) => {
    const url = URL.parse(text);
    return url?.hostname && protocols.includes(url.protocol) && /^\/?$/.test(url.pathname + url.search + url.hash);
  }, `must be a URL like ${example}`);
}

export const proxySchema = z.strictObject({
  url: urlOf(['http:', 'https:'], 'http://proxy.example.com:3128'),
  except: z
    .array(
      z
        .string()
        .refine(
          (text) => /^[\w.:-]+$/.test(text) || z.cidrv4().safeParse(text).success,
          'must be a domain, an address or an IPv4 range',
        ),
    )
    .max(256)
    .default([]),
});

export type Proxy = z.output<typeof proxySchema>;

export const auditSchema = z.strictObject({
  syslog: urlOf(['udp:', 'tcp:', 'tls:'], 'tls://logs.example.com:6514 (or udp://, tcp://)').optional(),
});
