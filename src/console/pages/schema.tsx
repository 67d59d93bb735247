// A JSON Schema of the OpenAPI file, as a list of fields that unfolds.

import type { ComponentChildren, VNode } from 'preact';
import { useState } from 'preact/hooks';

export interface Schema {
  $ref?: string;
  type?: string | string[];
  format?: string;
  description?: string;
  enum?: unknown[];
  const?: unknown;
  default?: unknown;
  minimum?: number;
  maximum?: number;
  properties?: Record<string, Schema>;
  required?: string[];
  additionalProperties?: Schema | boolean;
  items?: Schema;
  anyOf?: Schema[];
  oneOf?: Schema[];
  allOf?: Schema[];
}

export type Named = Record<string, Schema>;

/** Beyond this a bound only says that a number is exact. */
const NO_BOUND = 2 ** 52;

/** Its content is made only when it is open, since the whole reference would be too large a page. */
export function Unfolding({ summary, children }: { summary: ComponentChildren; children(): ComponentChildren }): VNode {
  const [open, setOpen] = useState(false);
  return (
    <details onToggle={({ currentTarget }) => setOpen(currentTarget.open)}>
      <summary>{summary}</summary>
      {open && children()}
    </details>
  );
}

function resolved(schema: Schema, named: Named): Schema {
  const parts = [
    named[schema.$ref?.split('/').at(-1) ?? ''],
    ...(schema.allOf ?? []).map((part) => resolved(part, named)),
  ];
  return Object.assign({}, ...parts, schema);
}

function typeOf(given: Schema, named: Named): string {
  const {
    type = 'any',
    format,
    enum: values,
    const: only,
    items,
    additionalProperties,
    properties,
    anyOf,
    oneOf,
  } = resolved(given, named);
  const choices = anyOf ?? oneOf;
  if (values || only !== undefined) return (values ?? [only]).map((value) => JSON.stringify(value)).join(' | ');
  if (choices) return [...new Set(choices.map((choice) => typeOf(choice, named)))].join(' or ');
  if (items) return `list of ${typeOf(items, named)}`;
  if (!properties && typeof additionalProperties === 'object') return `map of ${typeOf(additionalProperties, named)}`;
  return given.$ref?.split('/').at(-1) ?? format ?? [type].flat().join(' or ');
}

/** The objects that it is, holds, or may be. */
function objectsIn(given: Schema, named: Named): Schema[] {
  const schema = resolved(given, named);
  const { properties = {}, items, additionalProperties: values, anyOf = [], oneOf = [] } = schema;
  if (Object.keys(properties).length > 0) return [schema];
  return [...anyOf, ...oneOf, items, values].flatMap((inner) =>
    typeof inner === 'object' ? objectsIn(inner, named) : [],
  );
}

export function FieldLine(props: {
  name: string;
  schema: Schema;
  required: boolean;
  named: Named;
  note?: string | undefined;
}): VNode {
  const { name, schema, required, named, note } = props;
  const { description = note, default: usual, minimum = -NO_BOUND, maximum = NO_BOUND } = resolved(schema, named);
  const bounds = [minimum > -NO_BOUND && `from ${minimum}`, maximum < NO_BOUND && `up to ${maximum}`]
    .filter(Boolean)
    .join(' ');
  const traits = [
    typeOf(schema, named),
    bounds,
    required && 'required',
    usual !== undefined && `default ${JSON.stringify(usual)}`,
  ];
  const line = (
    <>
      <code>{name}</code> <span class="muted">{traits.filter(Boolean).join(', ')}</span> {description}
    </>
  );
  return (
    <li>
      {objectsIn(schema, named).length > 0 ? (
        <Unfolding summary={line}>{() => <Fields schema={schema} named={named} />}</Unfolding>
      ) : (
        line
      )}
    </li>
  );
}

export function Fields({ schema, named }: { schema: Schema; named: Named }): VNode {
  return (
    <>
      {objectsIn(schema, named).map(({ properties = {}, required = [] }, at) => (
        <ul key={at} class="schema">
          {Object.entries(properties).map(([name, field]) => (
            <FieldLine key={name} name={name} schema={field} required={required.includes(name)} named={named} />
          ))}
        </ul>
      ))}
    </>
  );
}
