// Who runs which template, and so keeps its image, flavor and secrets from being deleted.

import type { State } from '../raft-view/state.js';
import type { ImageSource } from '../resources/image-source.js';
import { isFinished } from '../resources/task.js';
import type { Template } from '../resources/template.js';

export interface TemplateUse {
  /** Such as "function acme/hello". */
  user: string;
  spec: Template;
  source: ImageSource | undefined;
  /** False for a version that is only kept for a rollback. */
  live: boolean;
}

/** Of functions, and of tasks that may still run: in one project, or in all. */
export function templateUses(state: State, project?: string): TemplateUse[] {
  const [functions, tasks] =
    project === undefined
      ? [state.all('functions'), state.all('tasks')]
      : [state.find('functions', 'project', project), state.find('tasks', 'project', project)];
  return [
    ...functions.flatMap(({ id, row }) =>
      row.internal.versions.map(({ spec, source }, index) => ({
        user: `function ${id}`,
        spec,
        source,
        live: index === 0 || row.status.versions[index]?.state === 'Serving',
      })),
    ),
    ...tasks.flatMap(({ id, row }) =>
      isFinished(row) ? [] : [{ user: `task ${id}`, spec: row.spec, source: row.internal.source, live: true }],
    ),
  ];
}

/** The microVMs, functions and tasks whose template `matches`. */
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
