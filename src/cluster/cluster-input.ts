import { dirname, resolve } from 'node:path';
import { applianceName } from '../resources/addressing.js';
import { type ClusterFile, clusterFileSchema } from '../resources/cluster-file.js';
import { readConfig } from '../runtime/config-file.js';
import { readRequired } from '../runtime/files.js';
import { checkOwnCertificate } from '../runtime/own-certificate.js';
import { certificatesIn } from '../runtime/pem.js';

/** The cluster file, and the text of the files that it names. */
export interface ClusterInput {
  file: ClusterFile;
  trustedCas: string | undefined;
  tls: { cert: string; key: string; ca: string | undefined } | undefined;
  warnings: string[];
}

/** Only the certificates are kept, so that a key in the same file cannot reach hosts or clients. */
async function readCertificates(path: string, field: string): Promise<string> {
  return certificatesIn(await readRequired(path, field), `${field} (${path})`).join('');
}

export async function readClusterInput(path: string): Promise<ClusterInput> {
  const file = await readConfig(path, clusterFileSchema);
  const beside = (name: string): string => resolve(dirname(path), name);
  const tls = file.tls && {
    cert: await readCertificates(beside(file.tls.certFile), 'tls.certFile'),
    key: await readRequired(beside(file.tls.keyFile), 'tls.keyFile'),
    ca: file.tls.caFile && (await readCertificates(beside(file.tls.caFile), 'tls.caFile')),
  };
  const names = [`api.${file.zone}`, ...file.dcs.map(({ name }) => applianceName(name, file.zone))];
  return {
    file,
    tls,
    trustedCas: file.trustedCaFile && (await readCertificates(file.trustedCaFile, 'trustedCaFile')),
    warnings: tls ? checkOwnCertificate(tls.cert, tls.key, names) : [],
  };
}
