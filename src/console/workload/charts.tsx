import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import type { Activity } from '../../resources/journal.js';
import { usePolled } from '../data/polled.js';
import { Chart } from '../parts/chart.js';
import { Card } from '../parts/pieces.js';
import { Loaded, Missing } from '../parts/states.js';

const SPANS = { '5m': 'Last 5 minutes', '15m': 'Last 15 minutes', '1h': 'Last hour' };

type Figure = Exclude<keyof Activity['points'][number], 'time'>;

export function Charts({ path, hosted, tokens }: { path: string; hosted: boolean; tokens: boolean }): VNode {
  const [span, setSpan] = useState('15m');
  const reading = usePolled<Activity>(`${path}/activity?span=${span}`, 3000, 'always');
  const picker = (
    <select aria-label="Time span" value={span} onChange={({ currentTarget }) => setSpan(currentTarget.value)}>
      {Object.entries(SPANS).map(([value, label]) => (
        <option key={value} value={value}>
          {label}
        </option>
      ))}
    </select>
  );
  return (
    <Card title="Activity" tools={picker}>
      <Loaded what="activity" reading={reading}>
        {({ points, stepSeconds, missing }) => {
          const chart = (title: string, figures: Record<string, Figure>): VNode => (
            <Chart
              title={title}
              times={points.map(({ time }) => time)}
              series={Object.entries(figures).map(([name, figure]) => ({
                name,
                values: points.map((point) => point[figure]),
              }))}
            />
          );
          return (
            <>
              <Missing dcs={missing} what="calls" />
              <div class="charts">
                {hosted && chart('Replicas', { ready: 'replicas' })}
                {hosted && chart('Queue depth', { calls: 'queued' })}
                {chart(`Calls in ${stepSeconds} s`, { all: 'calls', failed: 'failed' })}
                {chart('Latency, ms', { median: 'medianMs', p95: 'p95Ms' })}
                {tokens &&
                  chart(`Tokens in ${stepSeconds} s`, { prompt: 'promptTokens', completion: 'completionTokens' })}
              </div>
            </>
          );
        }}
      </Loaded>
    </Card>
  );
}
