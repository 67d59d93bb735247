import type { ComponentChildren, VNode } from 'preact';
import { useState } from 'preact/hooks';
import { plain } from '../../resources/plain-text.js';

export type Row = Record<string, ComponentChildren>;

const ACRONYMS: Record<string, string> = { RAM: 'RAM', AZ: 'AZ', GPUS: 'GPUs', VCPU: 'vCPU' };

/** A kind's own columns, with headings for a page. */
export function cellsOf(columns: Record<string, string | number | undefined>): Row {
  const heading = (name: string): string => ACRONYMS[name] ?? name.charAt(0) + name.slice(1).toLowerCase();
  return Object.fromEntries(Object.entries(columns).map(([name, value]) => [heading(name), value]));
}

interface TableProps<Item> {
  label: string;
  items: readonly Item[];
  keyOf(item: Item): string;
  rowOf(item: Item): Row;
  pageSize?: number;
}

/** It draws one page at a time. Columns that are empty on that page are left out. */
export function Table<Item>({ label, items, keyOf, rowOf, pageSize = 50 }: TableProps<Item>): VNode {
  const [wanted, setWanted] = useState(0);
  const lastPage = Math.max(0, Math.ceil(items.length / pageSize) - 1);
  const page = Math.min(wanted, lastPage);
  const rows = items
    .slice(page * pageSize, (page + 1) * pageSize)
    .map((item) => ({ key: keyOf(item), cells: rowOf(item) }));
  const isEmpty = (cell: ComponentChildren): boolean => cell === undefined || cell === '' || cell === false;
  const headings = Object.keys(rows[0]?.cells ?? {}).filter((name) => !rows.every(({ cells }) => isEmpty(cells[name])));
  const shown = (cell: ComponentChildren): ComponentChildren => (typeof cell === 'string' ? plain(cell) : cell);
  const first = page * pageSize + 1;
  return (
    <>
      <div class="scrolls">
        <table aria-label={label}>
          <thead>
            <tr>
              {headings.map((name) => (
                <th key={name} scope="col">
                  {name}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {rows.map(({ key, cells }) => (
              <tr key={key}>
                {headings.map((name) => (
                  <td key={name} data-column={name}>
                    {shown(cells[name])}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {lastPage > 0 && (
        <div class="pager">
          <span role="status">
            {first.toLocaleString('en')} to {(first + rows.length - 1).toLocaleString('en')} of{' '}
            {items.length.toLocaleString('en')}
          </span>
          <button type="button" aria-disabled={page === 0} onClick={() => setWanted(Math.max(0, page - 1))}>
            Previous
          </button>
          <button
            type="button"
            aria-disabled={page === lastPage}
            onClick={() => setWanted(Math.min(lastPage, page + 1))}
          >
            Next
          </button>
        </div>
      )}
    </>
  );
}
