// The small things that pages are made of.

import type { ComponentChildren, VNode } from 'preact';
import { useId, useLayoutEffect, useRef } from 'preact/hooks';

const TONES = {
  good: ['Running', 'Ready', 'Succeeded', 'Completed', 'healthy', 'free'],
  busy: [
    'Pending',
    'Starting',
    'Stopping',
    'Queued',
    'Launched',
    'Unknown',
    'no quorum',
    'cordoned',
    'draining',
    'on hold',
  ],
  bad: ['Failed', 'Failing', 'Errored', 'Unavailable', 'RunTimeExceeded', 'QueueTimeExceeded', 'unreachable'],
};

export function toneOf(state: string): string {
  return Object.entries(TONES).find(([, states]) => states.includes(state))?.[0] ?? 'calm';
}

export function Badge({ state }: { state: string }): VNode {
  return <span class={`badge ${toneOf(state)}`}>{state}</span>;
}

/**
 * It takes the focus, so that the keyboard and a screen reader go on from the new page. It does so before the paint,
 * or it could take it from a field that the user has already chosen.
 */
export function PageHead({ title, children }: { title: string; children?: ComponentChildren }): VNode {
  const heading = useRef<HTMLHeadingElement>(null);
  useLayoutEffect(() => {
    document.title = `${title} · Weft`;
    heading.current?.focus();
  }, [title]);
  return (
    <div class="page-head">
      <h1 ref={heading} tabIndex={-1}>
        {title}
      </h1>
      {children}
    </div>
  );
}

export function Card(props: { title: string; tools?: ComponentChildren; children: ComponentChildren }): VNode {
  const id = useId();
  return (
    <section class="card" aria-labelledby={id}>
      <div class="card-head">
        <h2 id={id}>{props.title}</h2>
        {props.tools}
      </div>
      {props.children}
    </section>
  );
}

/** Those without a value are left out. */
export function Facts({ of }: { of: Record<string, ComponentChildren> }): VNode {
  return (
    <dl class="facts">
      {Object.entries(of)
        .filter(([, value]) => value !== undefined && value !== '')
        .map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
    </dl>
  );
}

export function Share({ used, of, label }: { used: number; of: number; label: string }): VNode {
  const share = of === 0 ? Number(used > 0) : Math.min(1, used / of);
  return <meter aria-label={label} value={share} low={0.75} high={0.9} optimum={0} />;
}

export function Search(props: { label: string; value: string; onInput(text: string): void }): VNode {
  const { label, value, onInput } = props;
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      value={value}
      onInput={(event) => onInput(event.currentTarget.value)}
    />
  );
}

/** Text that may be long. It scrolls by keyboard too. */
export function Output({ label, children }: { label: string; children: string }): VNode {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: a box that scrolls must take the focus
    <section class="output" aria-label={label} tabIndex={0}>
      <pre>{children}</pre>
    </section>
  );
}
