import type { ComponentChildren, VNode } from 'preact';
import { useId, useLayoutEffect, useRef, useState } from 'preact/hooks';
import { Failure } from './states.js';

/** The browser's own modal, which keeps the focus inside, closes on Escape and gives the focus back. */
export function Dialog(props: { title: string; wide?: boolean; onClose(): void; children: ComponentChildren }): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const id = useId();
  useLayoutEffect(() => {
    const { current } = dialog;
    current?.showModal();
    return () => current?.close();
  }, []);
  return (
    <dialog ref={dialog} class={props.wide ? 'wide' : ''} aria-labelledby={id} onClose={props.onClose}>
      <h2 id={id}>{props.title}</h2>
      {props.children}
    </dialog>
  );
}

/** Runs one piece of work at a time, and keeps its error. */
export function useWork(): { busy: boolean; error: unknown; run(work: () => Promise<unknown>): void } {
  const [{ busy, error }, setState] = useState<{ busy: boolean; error?: unknown }>({ busy: false });
  const run = (work: () => Promise<unknown>): void => {
    if (busy) return;
    setState({ busy: true });
    work().then(
      () => setState({ busy: false }),
      (failure) => setState({ busy: false, error: failure }),
    );
  };
  return { busy, error, run };
}

interface Confirmation {
  /** The verb on both buttons. */
  action: string;
  subject: string;
  consequence: string;
  danger?: boolean | undefined;
  onConfirm(): Promise<unknown>;
}

function Confirm({
  action,
  subject,
  consequence,
  danger,
  onConfirm,
  onClose,
}: Confirmation & { onClose(): void }): VNode {
  const { busy, error, run } = useWork();
  return (
    <Dialog title={`${action} ${subject}?`} onClose={onClose}>
      <p>{consequence}</p>
      {error !== undefined && <Failure error={error} />}
      <div class="buttons">
        <button type="button" onClick={onClose}>
          Back
        </button>
        <button
          type="button"
          class={danger ? 'primary danger' : 'primary'}
          aria-disabled={busy}
          onClick={() => run(() => onConfirm().then(onClose))}
        >
          {action}
        </button>
      </div>
    </Dialog>
  );
}

/** A button that asks before it acts. */
export function ConfirmButton(props: Confirmation): VNode {
  // What was asked about is what is done, even if the page changes behind the dialog.
  const [asked, setAsked] = useState<Confirmation>();
  return (
    <>
      <button
        type="button"
        class={props.danger ? 'danger' : ''}
        aria-label={`${props.action} ${props.subject}`}
        onClick={() => setAsked(props)}
      >
        {props.action}
      </button>
      {asked && <Confirm {...asked} onClose={() => setAsked(undefined)} />}
    </>
  );
}
