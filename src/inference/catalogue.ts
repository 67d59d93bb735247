// Which model a caller means, and which they may use.

import type { View } from '../raft-view/view.js';
import { codeOf, invalidField, listSome, quote, WeftError } from '../resources/errors.js';
import { recordId } from '../resources/stored.js';
import type { StoredModel } from '../resources/stored-model.js';
import type { Caller } from '../serving/entrance.js';

export class Catalogue {
  /** By name and alias, each bare and after its project. It is made again after a change. */
  #byName: Map<string, string[]> | undefined;

  constructor(
    private readonly view: View,
    signal: AbortSignal,
  ) {
    const stop = view.changed.listen((commit) => {
      if (commit?.changes.some(({ table }) => table === 'models') ?? true) this.#byName = undefined;
    });
    signal.addEventListener('abort', stop);
  }

  usableBy(caller: Caller): StoredModel[] {
    const { view } = this;
    const all = caller.project ? view.find('models', 'project', caller.project) : view.all('models');
    return all
      .filter(({ row }) => caller.mayUseModel(row.project ?? '', row.name))
      .sort((a, b) => (a.id < b.id ? -1 : 1))
      .map(({ row }) => row);
  }

  /** One with a model that they may use: whose room a large body takes until its model is known. */
  someProjectOf(caller: Caller): string {
    const project = this.usableBy(caller)[0]?.project;
    if (project) return project;
    const message = 'there is no model that you may use';
    throw new WeftError('not_found', message, [{ field: 'model', message }]);
  }

  /** By a name or an alias, bare or after its project. */
  named(name: string): StoredModel[] {
    this.#byName ??= this.#index();
    const ids = this.#byName.get(name) ?? [];
    return ids.map((id) => this.view.get('models', id)?.row).filter((row) => row !== undefined);
  }

  resolve(caller: Caller, name: string): StoredModel {
    const named = this.named(name);
    const usable = named.filter((model) => caller.mayUseModel(model.project ?? '', model.name));
    if (usable.length > 1)
      throw invalidField(
        'model',
        `${quote(name)} is in several of your projects: say ${listSome(usable.map(recordId).sort())}`,
      );
    if (usable[0]) return usable[0];
    for (const model of named) {
      try {
        caller.authorizeModel(model.project ?? '', model.name);
      } catch (error) {
        // Its own words would name another's project.
        if (codeOf(error) !== 'not_found') throw error;
      }
    }
    throw noSuchModel(name);
  }

  #index(): Map<string, string[]> {
    const byName = new Map<string, string[]>();
    for (const { id, row } of this.view.all('models')) {
      const bare = new Set([row.name, ...(row.spec.aliases ?? [])]);
      for (const name of [...bare].flatMap((each) => [each, `${row.project}/${each}`]))
        byName.get(name)?.push(id) ?? byName.set(name, [id]);
    }
    return byName;
  }
}

export function noSuchModel(name: string): WeftError {
  const message = `there is no model ${quote(name)}; GET /v1/models lists those that you may use`;
  return new WeftError('not_found', message, [{ field: 'model', message }]);
}
