// What a part shows while it is loading, when it is empty, and when it has failed.

import type { ComponentChildren, VNode } from 'preact';
import { messageOf } from '../../resources/errors.js';
import { plain } from '../../resources/plain-text.js';
import type { Reading } from '../data/polled.js';
import { asSentence } from './format.js';

export function Failure({ error }: { error: unknown }): VNode {
  return (
    <p class="failure" role="alert">
      {asSentence(plain(messageOf(error)))}
    </p>
  );
}

export function Empty({ children }: { children: ComponentChildren }): VNode {
  return <p class="empty">{children}</p>;
}

export function Loading({ what }: { what: string }): VNode {
  return (
    <p class="loading" role="status">
      Loading {what}…
    </p>
  );
}

/** Data from before an error stays, and is marked as old. */
export function Loaded<Data>(props: {
  what: string;
  reading: Reading<Data>;
  children(data: Data): ComponentChildren;
}): VNode {
  const { data, error } = props.reading;
  if (data === undefined) return error ? <Failure error={error} /> : <Loading what={props.what} />;
  return (
    <>
      {error !== undefined && <p class="outdated">Not up to date: {plain(messageOf(error))}.</p>}
      {props.children(data)}
    </>
  );
}

/** What a gateway that did not answer leaves out. */
export function Missing({ dcs, what }: { dcs: readonly string[]; what: string }): VNode | null {
  if (dcs.length === 0) return null;
  return (
    <p class="outdated">
      Without the {what} of DC {dcs.join(' and ')}, which did not answer.
    </p>
  );
}
