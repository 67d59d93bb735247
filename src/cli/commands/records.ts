import type { Collection, WriteOptions } from '../../client/collection.js';
import { listSome, messageOf, quote, WeftError } from '../../resources/errors.js';
import type { Kind, RecordOf } from '../../resources/kind.js';
import { kinds, type Plural } from '../../resources/kinds.js';
import { parseDuration } from '../../resources/quantity.js';
import { type Context, type Globals, openContext } from '../context.js';
import { type Columns, print, printItem, printRecord, printTable, rowOf } from '../output.js';
import { progressLines, tell } from '../terminal.js';
import { lastWords } from './tenant-output.js';

export interface WaitOptions extends Globals {
  wait?: boolean;
  timeout: string;
}

function collectionOf(
  { client, project }: Context,
  plural: Plural,
): Pick<Collection<Kind>, 'list' | 'get' | 'delete' | 'watch' | 'follow'> {
  const member = client[plural === 'api-keys' ? 'apiKeys' : plural === 'power-budgets' ? 'powerBudgets' : plural];
  return typeof member === 'function' ? Reflect.apply(member, client, [project]) : member;
}

export async function list(
  plural: Plural,
  options: Globals & { label?: Record<string, string>; watch?: boolean },
): Promise<void> {
  const kind: Kind = kinds[plural];
  const context = await openContext(options);
  const collection = collectionOf(context, plural);
  const { output, label: labels } = options;
  const { items, revision } = await collection.list({ labels });
  const columns: Columns | undefined = options.watch ? new Map() : undefined;
  const show = (event: string, records: readonly RecordOf<Kind>[]): void =>
    printTable(
      records.map((record) => ({ EVENT: columns && event.padEnd('delete'.length), ...rowOf(kind, record) })),
      columns,
    );
  (options.watch ? printItem : print)(output, { items, revision }, () => {
    if (items.length > 0) show('put', items);
    else tell(`No ${plural}${kind.inProject ? ` in the project ${context.project}` : ''}.`);
  });
  if (!options.watch) return;
  for await (const { type, record } of collection.watch({ labels, after: revision }))
    printItem(output, { type, record }, () => show(type, [record]));
}

export async function get(plural: Plural, options: Globals, name: string): Promise<void> {
  const record = await collectionOf(await openContext(options), plural).get(name);
  printRecord(options.output, kinds[plural], record);
  if (options.output !== 'table') return;
  const lines: unknown = Reflect.get(Object(record.status), 'console');
  if (Array.isArray(lines) && lines.length > 0) tell(lastWords(lines));
}

export async function remove(
  plural: Plural,
  options: WaitOptions & { force?: boolean },
  names: string[],
): Promise<void> {
  const { noun } = kinds[plural];
  const context = await openContext(options);
  const collection = collectionOf(context, plural);
  const forced: WriteOptions & { force?: boolean } = { force: options.force };
  const deleted: string[] = [];
  const refusals: WeftError[] = [];
  for (const [index, name] of names.entries()) {
    try {
      await collection.delete(name, forced);
      deleted.push(name);
      tell(`${plural === 'microvms' ? 'Deleting' : 'Deleted'} ${noun} ${name}`);
    } catch (error) {
      if (!(error instanceof WeftError)) throw error;
      refusals.push(error);
      if ([403, 404, 409, 422].includes(error.status)) continue;
      // Any other failure would only come again for each name.
      if (index + 1 < names.length) tell(`Not tried: ${listSome(names.slice(index + 1).map(quote))}`);
      break;
    }
  }
  const signal = AbortSignal.timeout(parseDuration(options.timeout));
  const progress = progressLines();
  for (const name of options.wait ? deleted : []) {
    for await (const _ of collection.follow(name, { signal })) progress(`Waiting until ${name} is gone`);
    if (signal.aborted)
      throw new WeftError(
        'unavailable',
        `${noun} ${name} is still there after ${options.timeout}: see "weft ${noun} get ${name}"`,
      );
  }
  const [first] = refusals;
  if (!first || deleted.length > 0) print(options.output, { deleted }, () => {});
  if (first) throw new WeftError({ ...first.toProblem(), detail: [...new Set(refusals.map(messageOf))].join('; ') });
}
