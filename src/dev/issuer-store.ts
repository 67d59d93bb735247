import type { Adapter, AdapterPayload } from 'oidc-provider';
import { z } from 'zod';
import { readState, writeState } from '../runtime/files.js';

const MOST_ITEMS = 5000;

const fileSchema = z.object({
  items: z.array(z.tuple([z.string(), z.object({ payload: z.custom<AdapterPayload>(), expiresAt: z.number() })])),
});

/** The embedded issuer's sessions and refresh tokens, in one file, so that a sign-in survives a restart. */
export async function openIssuerStore(file: string): Promise<(model: string) => Adapter> {
  const items = new Map((await readState(file, fileSchema))?.items);
  let saving = Promise.resolve();
  const save = (): Promise<void> => {
    for (const [key, { expiresAt }] of items) if (expiresAt < Date.now() || items.size > MOST_ITEMS) items.delete(key);
    saving = saving.catch(() => {}).then(() => writeState(file, { items: [...items] }));
    return saving;
  };
  return (model) => {
    const own = () =>
      [...items].filter(([key, { expiresAt }]) => key.startsWith(`${model}:`) && expiresAt > Date.now());
    const findBy = async (field: 'uid' | 'userCode', value: string) =>
      own().find(([, { payload }]) => payload[field] === value)?.[1].payload;
    return {
      find: async (id) => own().find(([key]) => key === `${model}:${id}`)?.[1].payload,
      findByUid: (uid) => findBy('uid', uid),
      findByUserCode: (code) => findBy('userCode', code),
      upsert: (id, payload, expiresIn) => {
        items.set(`${model}:${id}`, { payload, expiresAt: Date.now() + expiresIn * 1000 });
        return save();
      },
      consume: (id) => {
        const item = items.get(`${model}:${id}`);
        if (item) item.payload.consumed = Math.floor(Date.now() / 1000);
        return save();
      },
      destroy: (id) => {
        items.delete(`${model}:${id}`);
        return save();
      },
      revokeByGrantId: (grantId) => {
        for (const [key, { payload }] of own()) if (payload.grantId === grantId) items.delete(key);
        return save();
      },
    };
  };
}
