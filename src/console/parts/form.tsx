import type { ComponentChildren, VNode } from 'preact';
import { useId, useLayoutEffect, useRef } from 'preact/hooks';
import { codeOf, invalidField } from '../../resources/errors.js';
import { nameSchema } from '../../resources/names.js';
import { plain } from '../../resources/plain-text.js';
import type { Api } from '../data/api.js';
import { Dialog, useWork } from './dialog.js';
import { type Field, placeErrors, type Values, valuesOf } from './form-values.js';
import { Failure } from './states.js';

/** It is checked here, since it goes into the URL. */
export const NAME_FIELD: Field = {
  path: 'name',
  label: 'Name',
  required: true,
  parse: (text) => {
    const problem = nameSchema.safeParse(text).error?.issues[0];
    if (problem) throw new Error(problem.message);
    return text;
  },
};

/** From a form that has NAME_FIELD. It never replaces a record. */
export function createRecord<Created>(api: Api, collection: string, { name, spec = {} }: Values): Promise<Created> {
  return api
    .json<Created>(`${collection}/${name}`, { method: 'PUT', body: { spec }, headers: { 'if-none-match': '*' } })
    .catch((error) =>
      Promise.reject(codeOf(error) === 'precondition_failed' ? invalidField('name', 'is taken') : error),
    );
}

function Input({ field, errors }: { field: Field; errors: string[] | undefined }): VNode {
  const { path, label, hint, initial = '', required, options, multiline } = field;
  const id = useId();
  const common = {
    id,
    name: path,
    'aria-required': required,
    'aria-invalid': Boolean(errors),
    'aria-describedby': `${id}-note`,
  };
  return (
    <div class={multiline ? 'field whole' : 'field'}>
      <label for={id}>{label}</label>
      {options ? (
        <select {...common}>
          {options.map((option) => {
            const [value, text] = typeof option === 'string' ? [option, option] : option;
            return (
              <option key={value} value={value}>
                {text}
              </option>
            );
          })}
        </select>
      ) : multiline ? (
        <textarea {...common} rows={2} spellcheck={false} defaultValue={initial} />
      ) : (
        <input {...common} type="text" autocomplete="off" spellcheck={false} defaultValue={initial} />
      )}
      <small id={`${id}-note`} class={errors ? 'wrong' : ''}>
        {errors ? plain(errors.join('; ')) : hint}
      </small>
    </div>
  );
}

interface FormProps {
  title: string;
  action: string;
  fields: readonly Field[];
  children?: ComponentChildren;
  onSubmit(values: Values): Promise<unknown>;
  onClose(): void;
}

/** After an error all that was typed stays, and the focus goes to the first field that is wrong. */
export function FormDialog({ title, action, fields, children, onSubmit, onClose }: FormProps): VNode {
  const form = useRef<HTMLFormElement>(null);
  const { busy, error, run } = useWork();
  const { byField, general } = placeErrors(fields, error);
  // Before the paint: what is typed once the error shows must reach its field.
  useLayoutEffect(() => form.current?.querySelector<HTMLElement>('[aria-invalid=true]')?.focus(), [error]);
  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    const typed = new FormData(form.current ?? undefined);
    run(async () => onSubmit(valuesOf(fields, (path) => String(typed.get(path) ?? ''))).then(onClose));
  };
  return (
    <Dialog title={title} wide={fields.length > 3} onClose={onClose}>
      <form ref={form} onSubmit={submit}>
        {children}
        <div class="fields">
          {fields.map((field) => (
            <Input key={field.path} field={field} errors={byField.get(field.path)} />
          ))}
        </div>
        {general && <Failure error={error} />}
        <div class="buttons">
          <button type="button" onClick={onClose}>
            Cancel
          </button>
          <button type="submit" class="primary" aria-disabled={busy}>
            {action}
          </button>
        </div>
      </form>
    </Dialog>
  );
}
