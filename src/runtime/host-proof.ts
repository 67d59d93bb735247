// How a host shows that it holds its key, when its certificate may have expired.
import { createPrivateKey, createPublicKey, KeyObject } from 'node:crypto';
import { EmbeddedJWK, exportJWK, jwtVerify, SignJWT } from 'jose';
import { messageOf, WeftError } from '../resources/errors.js';

const AUDIENCE = 'weft:host-certificate';
/** A copied proof only gets a certificate for a key that the copier lacks, so the clocks may differ by this much. */
const VALID_SECONDS = 300;

export async function signHostProof(name: string, key: string): Promise<string> {
  return new SignJWT()
    .setProtectedHeader({ alg: 'ES256', jwk: await exportJWK(createPublicKey(key)) })
    .setAudience(AUDIENCE)
    .setSubject(name)
    .setIssuedAt()
    .setExpirationTime('60s')
    .sign(createPrivateKey(key));
}

/** The public key, in PEM, that signed `proof`. The caller must check that it is the key of the host `name`. */
export async function keyOfHostProof(name: string, proof: string): Promise<string> {
  try {
    const { key } = await jwtVerify(proof, EmbeddedJWK, {
      algorithms: ['ES256'],
      audience: AUDIENCE,
      subject: name,
      requiredClaims: ['exp'],
      maxTokenAge: 60,
      clockTolerance: VALID_SECONDS,
    });
    if (key instanceof Uint8Array) throw new Error('its key is not a public one');
    return KeyObject.from(key).export({ type: 'spki', format: 'pem' }).toString();
  } catch (error) {
    throw new WeftError(
      'unauthenticated',
      `the proof of the host's key is not valid (is its clock right?): ${messageOf(error)}`,
    );
  }
}
