// docs/config.md. Names, defaults and ranges come from the schemas, and meanings from settings.yaml.
import { readFileSync } from 'node:fs';
import { parse } from 'yaml';
import { GENERATED, page, table } from './markdown.js';

const code = (value) => `\`${typeof value === 'string' ? value : JSON.stringify(value).replaceAll(',', ', ')}\``;

/** Each setting of a schema, groups too, by a path such as `dcs[].host.name`. */
function settingsOf(schema, prefix = '', outerDefault = undefined) {
  return Object.entries(schema.properties ?? {}).flatMap(([name, node]) => {
    const path = prefix + name;
    const fallback = node.default ?? outerDefault?.[name];
    const inner = [...settingsOf(node, `${path}.`, fallback), ...settingsOf(node.items ?? {}, `${path}[].`)];
    const required = fallback === undefined && (schema.required ?? []).includes(name);
    return [{ path, node, fallback, required, isGroup: inner.length > 0 }, ...inner];
  });
}

function valuesOf({ enum: choices, type, description, minimum, maximum }) {
  if (choices) return choices.map(code).join(', ');
  const range = /^A (?:size|duration) from (\S+ to \w+)/.exec(description ?? '');
  if (range) return range[1].replace('0B to 1Pi', 'a size').replace(' to 1Pi', ' or more');
  if (type === 'integer') return maximum < Number.MAX_SAFE_INTEGER ? `${minimum} to ${maximum}` : `${minimum} or more`;
  return { array: 'a list', object: 'a map', boolean: '`true`, `false`' }[type] ?? '';
}

function defaultOf({ fallback, required }) {
  if (required) return 'required';
  return fallback === undefined || /^(\[\]|\{\})$/.test(JSON.stringify(fallback)) ? '' : code(fallback);
}

/** Gives the page, and the schemas with the meanings in them for editors. It throws if a setting has none. */
export function configReference(given) {
  const { intro, sections } = parse(readFileSync(new URL('settings.yaml', import.meta.url), 'utf8'));
  const schemas = JSON.parse(JSON.stringify(given));
  const all = sections
    .flatMap(({ files }) => Object.keys(files))
    .filter((file, at, files) => files.indexOf(file) === at)
    .flatMap((file) => settingsOf(schemas[`${file}.json`]).map((setting) => ({ ...setting, file })));
  const explained = new Set();

  function row(files, path, meaning) {
    const found = Object.entries(files).map(([file, prefix]) => {
      const setting = all.find((each) => each.file === file && each.path === prefix + path);
      if (!setting) throw new Error(`scripts/docs/settings.yaml has ${path}, which the ${file} file does not`);
      for (const each of all)
        if (each === setting || (each.file === file && each.path.startsWith(`${setting.path}.`))) explained.add(each);
      return setting;
    });
    const cells = [code(path), defaultOf(found[0]), valuesOf(found[0].node), meaning];
    for (const { node } of found) node.description = meaning.replace(/\[([^\]]+)\]\(.*?\)/g, '$1');
    return cells;
  }

  const blocks = sections.map(({ title, text, files, settings }) => [
    title && `## ${title}`,
    text?.trim(),
    table(
      ['Setting', 'Default', 'Values', 'Meaning'],
      Object.entries(settings).map(([path, meaning]) => row(files, path, meaning)),
    ),
  ]);
  const missing = all
    .filter((each) => !each.isGroup && !explained.has(each))
    .map(({ file, path }) => `${file}: ${path}`);
  if (missing.length > 0) throw new Error(`scripts/docs/settings.yaml lacks ${missing.join(', ')}`);
  return { page: page('# Config reference', GENERATED, intro.trim(), blocks), schemas };
}
