import { parseAllDocuments, type Tags } from 'yaml';
import { messageOf, WeftError } from '../resources/errors.js';

/** Kubernetes and Helm read YAML 1.1, where 0644 is octal and yes is true. But they know no times or dates, and "." is no number. */
function asKubernetes(tags: Tags): Tags {
  return tags.flatMap((tag): Tags => {
    if (typeof tag === 'string') return [tag];
    if (tag.format === 'TIME' || tag.tag.endsWith(':timestamp')) return [];
    if (tag.collection || !tag.test || !tag.tag.endsWith(':float')) return [tag];
    return [{ ...tag, test: new RegExp(`^(?=[-+]?\\.?(\\d|inf|nan))${tag.test.source}`, 'i') }];
  });
}

/** The documents that are not empty. */
export function readKubernetesYaml(text: string, subject: string): unknown[] {
  // The check for repeated keys takes quadratic time.
  const options = {
    version: '1.1',
    customTags: asKubernetes,
    uniqueKeys: false,
    stringKeys: true,
    logLevel: 'silent',
    prettyErrors: false,
  } as const;
  try {
    return parseAllDocuments(text, options).flatMap((document) => {
      const [error] = document.errors;
      if (error) throw new Error(`line ${text.slice(0, error.pos[0]).split('\n').length}: ${error.message}`);
      const value = document.toJS();
      return value === null ? [] : [value];
    });
  } catch (error) {
    throw new WeftError('invalid', `${subject} is not valid YAML: ${messageOf(error).slice(0, 300)}`);
  }
}
