// Who runs which template, and so keeps its image, flavor and secrets from being deleted.

import type { State } from '../raft-view/state.js';
import type { ImageSource } from '../resources/image-source.js';
import { imageOf, type StoredModel } from '../resources/stored-model.js';
import { guestsOf } from '../resources/stored-pool.js';
import { isFinished } from '../resources/task.js';
import type { Template } from '../resources/template.js';
import type { WeightSource } from '../resources/weights.js';

export interface TemplateUse {
  /** Such as "function acme/hello". */
  user: string;
  spec: Template;
  source: ImageSource | undefined;
  /** False for a version that is only kept for a rollback. */
  live: boolean;
}

/** Those of its spec, and those that still serve while a change rolls out or after it has failed. */
function templatesOfModel(state: State, { spec, internal }: StoredModel): Pick<TemplateUse, 'spec' | 'source'>[] {
  const current = state.get('pools', internal.pool ?? '')?.row.current;
  return [
    ...(spec.profiles ?? []).map((profile) => ({ spec: profile, source: imageOf(internal, profile.image) })),
    ...(current ? guestsOf(current) : []).map(({ template, source }) => ({ spec: template, source })),
  ];
}

/** The models of `project` that have weights which `match`, in their spec or in what still serves. */
export function modelsUsing(
  state: State,
  project: string,
  matches: (use: Pick<WeightSource, 'token' | 'volume'>) => boolean,
): string[] {
  return state.find('models', 'project', project).flatMap(({ id, row: { internal } }) => {
    const current = state.get('pools', internal.pool ?? '')?.row.current;
    const mounts = (current ? guestsOf(current) : []).flatMap(({ template }) => template.volumes ?? []);
    const uses = [
      ...(internal.weights ?? []).map(({ source }) => source),
      ...(current?.weightSets ?? []).flatMap(({ files }) => files),
      ...mounts.map(({ name }) => ({ volume: name })),
    ];
    return uses.some(matches) ? [`model ${id}`] : [];
  });
}

/** Of functions, of models, and of tasks that may still run: in one project, or in all. */
export function templateUses(state: State, project?: string): TemplateUse[] {
  const [functions, tasks, models] =
    project === undefined
      ? [state.all('functions'), state.all('tasks'), state.all('models')]
      : [
          state.find('functions', 'project', project),
          state.find('tasks', 'project', project),
          state.find('models', 'project', project),
        ];
  return [
    ...functions.flatMap(({ id, row }) =>
      row.internal.versions.map(({ spec, source }, index) => ({
        user: `function ${id}`,
        spec,
        source,
        live: index === 0 || row.status.versions[index]?.state === 'Serving',
      })),
    ),
    ...models.flatMap(({ id, row }) =>
      templatesOfModel(state, row).map((use) => ({ ...use, user: `model ${id}`, live: true })),
    ),
    ...tasks.flatMap(({ id, row }) =>
      isFinished(row) ? [] : [{ user: `task ${id}`, spec: row.spec, source: row.internal.source, live: true }],
    ),
  ];
}

/** The microVMs, functions, models and tasks whose template `matches`. */
export function usersOf(
  state: State,
  project: string | undefined,
  matches: (spec: Template, source: ImageSource | undefined) => boolean,
): string[] {
  const vms = project === undefined ? state.all('microvms') : state.find('microvms', 'project', project);
  const others = templateUses(state, project).filter(({ live, spec, source }) => live && matches(spec, source));
  return [
    ...vms.filter(({ row }) => matches(row.spec, row.internal.source)).map(({ id }) => `microvm ${id}`),
    ...new Set(others.map(({ user }) => user)),
  ];
}
