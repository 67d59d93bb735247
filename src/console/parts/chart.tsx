import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import { clockOf, short } from './format.js';

const BOX = { width: 360, height: 130, left: 38, right: 352, top: 8, bottom: 108 };

export interface Series {
  name: string;
  /** Undefined leaves a gap. */
  values: (number | undefined)[];
}

/** 2, 4, 6, 8 or 10 times a power of ten, so that the middle line has a round label too. */
function ceilingOf(most: number): number {
  const unit = 2 * 10 ** Math.max(0, Math.floor(Math.log10(most || 1)));
  return Math.max(1, Math.ceil(most / unit)) * unit;
}

export function Chart({ title, times, series }: { title: string; times: string[]; series: Series[] }): VNode {
  const [pointed, setPointed] = useState<number>();
  const mostOf = (values: Series['values']): number => Math.max(0, ...values.map((value) => value ?? 0));
  const ceiling = ceilingOf(mostOf(series.flatMap(({ values }) => values)));
  const last = times.length - 1;
  const x = (at: number): number => BOX.left + ((BOX.right - BOX.left) * at) / Math.max(1, last);
  const y = (value: number): number => BOX.bottom - ((BOX.bottom - BOX.top) * value) / ceiling;
  // The short stroke makes a lone value visible.
  const pathOf = (values: Series['values']): string =>
    values
      .map((value, at) =>
        value === undefined
          ? ''
          : `${values[at - 1] === undefined ? 'M' : 'L'}${x(at)} ${y(value)}${(values[at - 1] ?? values[at + 1]) === undefined ? 'm-3 0h6' : ''}`,
      )
      .join('');
  const point = ({ clientX, currentTarget }: { clientX: number; currentTarget: Element }): void => {
    const { left, width } = currentTarget.getBoundingClientRect();
    const share = (((clientX - left) / width) * BOX.width - BOX.left) / (BOX.right - BOX.left);
    setPointed(Math.min(last, Math.max(0, Math.round(share * last))));
  };
  const figure = ({ values }: Series): string => {
    const value = pointed === undefined ? mostOf(values) : values[pointed];
    return value === undefined ? 'none' : short(value);
  };
  return (
    <figure class="chart">
      <figcaption>
        <b>{title}</b>
        <span>
          {pointed === undefined ? 'peak' : clockOf(times[pointed] ?? '')}
          {series.map((each, index) => (
            <span key={each.name} class={`key series-${index}`}>
              {each.name} {figure(each)}
            </span>
          ))}
        </span>
      </figcaption>
      <svg
        viewBox={`0 0 ${BOX.width} ${BOX.height}`}
        role="img"
        aria-label={`${title} over time`}
        onPointerMove={point}
        onPointerLeave={() => setPointed(undefined)}
      >
        {[0, ceiling / 2, ceiling].map((value) => (
          <g key={value}>
            <line class="rule" x1={BOX.left} x2={BOX.right} y1={y(value)} y2={y(value)} />
            <text x={BOX.left - 6} y={y(value) + 4} text-anchor="end">
              {short(value)}
            </text>
          </g>
        ))}
        <text x={BOX.left} y={BOX.height - 5}>
          {clockOf(times[0] ?? '')}
        </text>
        <text x={BOX.right} y={BOX.height - 5} text-anchor="end">
          now
        </text>
        {pointed !== undefined && <line class="rule" x1={x(pointed)} x2={x(pointed)} y1={BOX.top} y2={BOX.bottom} />}
        {series
          .map(({ name, values }, index) => <path key={name} class={`line series-${index}`} d={pathOf(values)} />)
          .reverse()}
      </svg>
    </figure>
  );
}
