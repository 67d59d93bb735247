// The fields of a Kubernetes pod that Weft honours. Any other is refused by name.

import { z } from 'zod';
import { imageReferenceSchema } from '../resources/image.js';
import { guestTextSchema, labelsSchema, lineSchema, nameSchema, portSchema } from '../resources/names.js';
import { podLimits } from '../resources/pod.js';

const FACTORS: Record<string, number> = {
  m: 1e-3,
  '': 1,
  k: 1e3,
  M: 1e6,
  G: 1e9,
  T: 1e12,
  Ki: 2 ** 10,
  Mi: 2 ** 20,
  Gi: 2 ** 30,
  Ti: 2 ** 40,
};

/** In the order of their numbers. */
export const capabilities =
  `CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
  NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE
  SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM
  BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE`.split(/\s+/);

const quantity = z.preprocess(
  (value) => {
    const [, number, unit = ''] = /^(\d{0,20}\.?\d{1,20}(?:[eE][-+]?\d+)?)([a-zA-Z]*)$/.exec(String(value)) ?? [];
    return Number(number) * (FACTORS[unit] ?? Number.NaN);
  },
  z.number('must be a quantity such as 250m or 512Mi').max(2 ** 50),
);

/** An object whose fields may all be left out. */
export function some<Shape extends z.ZodRawShape>(shape: Shape) {
  return z.strictObject(shape).partial();
}

export function only<const Value extends string | boolean | number>(...values: [Value, ...Value[]]) {
  return z.literal(values, `Weft can honour only ${values.join(' or ')}`);
}

export const subdomainSchema = z.string().regex(/^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$/, 'must be a DNS name');
export const textMap = z.record(z.string(), guestTextSchema);
export const portOrName = z.union([portSchema, nameSchema]);
export const secondsSchema = z
  .int()
  .min(0)
  .max(365 * 86_400);
const id = z
  .int()
  .min(0)
  .max(2 ** 31 - 1);
const words = z.array(guestTextSchema).max(1024);
const mode = z.int().min(0).max(0o777);
const staysInside = (path: string): boolean => !path.split('/').includes('..');
const relativePath = lineSchema(1024).refine(
  (path) => !path.startsWith('/') && staysInside(path),
  'must be a relative path with no ".."',
);
const absolutePath = lineSchema(1024).startsWith('/').refine(staysInside, 'must have no ".."');

const handlerFields = {
  exec: z.strictObject({ command: words.min(1) }),
  httpGet: some({
    path: z.string().regex(/^[!-~]*$/, 'must be a URL path with no space'),
    scheme: only('HTTP'),
    httpHeaders: z.array(z.strictObject({ name: z.string().regex(/^[\w-]+$/), value: lineSchema(4096).default('') })),
  }).extend({ port: portOrName }),
  tcpSocket: z.strictObject({ port: portOrName }),
};
const hasOneHandler = (value: object): boolean => Object.keys(handlerFields).filter((key) => key in value).length === 1;
const ONE_HANDLER = 'needs one of exec, httpGet and tcpSocket';
const hook = some(handlerFields).refine(hasOneHandler, ONE_HANDLER);
const probe = some({
  ...handlerFields,
  initialDelaySeconds: secondsSchema,
  periodSeconds: secondsSchema,
  timeoutSeconds: secondsSchema,
  successThreshold: z.int().min(0).max(1e6),
  failureThreshold: z.int().min(0).max(1e6),
}).refine(hasOneHandler, ONE_HANDLER);
export type KubeProbe = z.output<typeof probe>;

const identityFields = {
  runAsUser: id,
  runAsGroup: id,
  runAsNonRoot: z.boolean(),
  seccompProfile: z.strictObject({ type: only('Unconfined', 'RuntimeDefault') }),
};
const capabilityList = z.array(
  z
    .string()
    .toUpperCase()
    .overwrite((name) => name.replace(/^CAP_/, ''))
    .pipe(z.enum(['ALL', ...capabilities], 'is no capability')),
);
const amounts = some({
  cpu: quantity,
  memory: quantity,
  'ephemeral-storage': quantity,
  'nvidia.com/gpu': quantity.pipe(z.int().max(64)),
});
const source = z.strictObject({ name: subdomainSchema, optional: z.boolean().optional() });
const keyRef = source.extend({ key: z.string() });
const variableName = z.string().regex(/^[!-<>-~]+$/, 'must be printable ASCII with no "="');

const containerSchema = some({
  imagePullPolicy: z.enum(['Always', 'IfNotPresent', 'Never']),
  command: words,
  args: words,
  workingDir: absolutePath,
  ports: z.array(some({ name: nameSchema, protocol: only('TCP', 'UDP') }).extend({ containerPort: portSchema })),
  env: z.array(
    some({
      value: guestTextSchema,
      valueFrom: some({
        configMapKeyRef: keyRef,
        secretKeyRef: keyRef,
        fieldRef: z.strictObject({ apiVersion: only('v1').optional(), fieldPath: z.string() }),
        resourceFieldRef: some({ divisor: quantity }).extend({
          resource: only('limits.cpu', 'limits.memory', 'requests.cpu', 'requests.memory'),
        }),
      }).refine((from) => Object.keys(from).length === 1, 'needs one source'),
    }).extend({ name: variableName }),
  ),
  envFrom: z.array(some({ prefix: variableName, configMapRef: source, secretRef: source })).max(32),
  resources: some({ requests: amounts, limits: amounts }),
  volumeMounts: z
    .array(
      some({ subPath: relativePath, readOnly: z.boolean(), mountPropagation: only('None') }).extend({
        name: nameSchema,
        mountPath: absolutePath.refine((path) => !/^\/+(proc(\/|$)|$)/.test(path), 'must not be / or in /proc'),
      }),
    )
    .max(64),
  startupProbe: probe,
  readinessProbe: probe,
  livenessProbe: probe,
  lifecycle: some({ postStart: hook, preStop: hook }),
  securityContext: some({
    ...identityFields,
    readOnlyRootFilesystem: z.boolean(),
    allowPrivilegeEscalation: z.boolean(),
    privileged: z.boolean(),
    capabilities: some({ add: capabilityList, drop: capabilityList }),
  }),
  stdin: only(false),
  tty: only(false),
  terminationMessagePath: z.string(),
  terminationMessagePolicy: z.string(),
}).extend({ name: nameSchema, image: imageReferenceSchema });
export type KubeContainer = z.output<typeof containerSchema> & { restartPolicy?: 'Always' | undefined };

const fileFields = {
  optional: z.boolean(),
  defaultMode: mode,
  items: z.array(z.strictObject({ key: z.string(), path: relativePath.min(1), mode: mode.optional() })),
};
const softOnly = some({ preferredDuringSchedulingIgnoredDuringExecution: z.unknown() });

export const kubePodSchema = some({
  initContainers: z
    .array(containerSchema.extend({ restartPolicy: only('Always').optional() }))
    .max(podLimits.containers / 2),
  volumes: z
    .array(
      some({
        emptyDir: some({ medium: only('Memory'), sizeLimit: quantity }),
        configMap: some(fileFields).extend({ name: subdomainSchema }),
        secret: some(fileFields).extend({ secretName: subdomainSchema }),
      }).extend({ name: nameSchema }),
    )
    .max(64),
  restartPolicy: z.enum(['Always', 'OnFailure', 'Never']),
  terminationGracePeriodSeconds: secondsSchema.max(3600),
  activeDeadlineSeconds: secondsSchema.min(1),
  securityContext: some({
    ...identityFields,
    fsGroup: id,
    fsGroupChangePolicy: z.string(),
    supplementalGroups: z.array(id).max(64),
  }),
  imagePullSecrets: z.array(z.strictObject({ name: nameSchema })).max(16),
  hostname: nameSchema,
  subdomain: nameSchema,
  hostAliases: z.array(z.strictObject({ ip: z.union([z.ipv4(), z.ipv6()]), hostnames: z.array(subdomainSchema) })),
  enableServiceLinks: z.boolean(),
  nodeSelector: labelsSchema,
  // Hosts have no taints, so every one is tolerated.
  tolerations: z.unknown(),
  affinity: some({ nodeAffinity: softOnly, podAffinity: softOnly, podAntiAffinity: softOnly }),
  serviceAccountName: z.string(),
  automountServiceAccountToken: z.boolean(),
  schedulerName: only('default-scheduler'),
  runtimeClassName: only('nvidia'),
  dnsPolicy: only('ClusterFirst'),
  hostNetwork: only(false),
  hostPID: only(false),
  hostIPC: only(false),
  shareProcessNamespace: only(false),
}).extend({
  containers: z
    .array(containerSchema)
    .min(1)
    .max(podLimits.containers / 2),
});
export type KubePod = z.output<typeof kubePodSchema>;
