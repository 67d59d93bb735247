import { z } from 'zod';

export const digestSchema = z.string().regex(/^sha256:[0-9a-f]{64}$/);

/** An archive in the cluster's blob store. */
export const blobSchema = z.object({ project: z.string(), id: z.string(), bytes: z.int() });
export type Blob = z.output<typeof blobSchema>;

/** Where a pinned image comes from: a registry, or an imported archive. */
export const imageSourceSchema = z
  .object({
    /** Of the manifest or index in a registry; of the whole archive for an import. */
    digest: digestSchema,
    /** `host` is as references write it, such as docker.io or registry.example.com:5000. */
    registry: z.object({ host: z.string(), repository: z.string() }).optional(),
    blob: blobSchema.optional(),
  })
  .refine(({ registry, blob }) => !registry !== !blob, 'needs either a registry or a blob');
export type ImageSource = z.output<typeof imageSourceSchema>;

export const registryAccessSchema = z.object({
  credentials: z.object({ username: z.string(), password: z.string() }).optional(),
  /** Present if an admin has allowed the registry, which may then be on an internal address. */
  allowed: z
    .object({
      /** Plain HTTP in place of HTTPS. */
      plainHttp: z.boolean(),
      /** In PEM. Trusted beside the system's CAs. */
      ca: z.string().optional(),
      /** Its token server and the stores that it redirects to, as HOST or HOST:PORT. They may be internal too. */
      otherHosts: z.array(z.string()),
    })
    .optional(),
});
export type RegistryAccess = z.output<typeof registryAccessSchema>;

/** How an image wants to be run. */
export const imageConfigSchema = z.object({
  entrypoint: z.array(z.string()),
  cmd: z.array(z.string()),
  /** As NAME=VALUE. */
  env: z.array(z.string()),
  /** Empty if the image names none, as is `workdir`. */
  user: z.string(),
  workdir: z.string(),
});
export type ImageConfig = z.output<typeof imageConfigSchema>;
