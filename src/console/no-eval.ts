// Zod tries `new Function` as each schema is made, which the page's policy forbids. So this is loaded first.
import { config } from 'zod';

config({ jitless: true });
