// Who runs which template, and so keeps its image, flavor and secrets from being deleted.

import type { State } from '../raft-view/state.js';
import type { ImageSource } from '../resources/image-source.js';
import { imageOf, type StoredModel } from '../resources/stored-model.js';
import { type FunctionVersion, guestsOf } from '../resources/stored-pool.js';
import type { Release, ReleasePod } from '../resources/stored-release.js';
import { isFinished } from '../resources/task.js';
import { type Template, templateSchema } from '../resources/template.js';
import type { WeightSource } from '../resources/weights.js';

type Loose = Partial<Omit<Template, 'image' | 'flavor'>> & { image?: string | undefined; flavor?: string | undefined };

/** What stands for the flavor of a pod that has none. */
const NO_FLAVOR = 'from-requests';

export function podTemplate(
  { images, flavor = NO_FLAVOR, secrets, graceMs, ...pod }: ReleasePod,
  hostSelector?: Template['hostSelector'],
): Template {
  return {
    image: images[0]?.name ?? '',
    flavor,
    // Its containers' own variables and files are in its `PodSpec`.
    secrets: secrets.map((use, index) => ({ ...use, env: `SECRET_${index}` })),
    stopGrace: `${graceMs / 1000}s`,
    hostSelector: { ...pod.hostSelector, ...hostSelector },
  };
}

/** Of a function or a task. With a chart it has the fields that hold for all pods, and the image and flavor of the lead. */
export function templateOf(spec: Loose, release: Release | undefined): Template {
  const lead = release?.pods.at(-1);
  return templateSchema.parse(lead ? { ...podTemplate(lead), hostSelector: spec.hostSelector } : spec);
}

/** One for each image that it runs. */
export function usesOf(
  spec: Loose,
  { source, release }: Pick<FunctionVersion, 'source' | 'release'>,
): Pick<TemplateUse, 'spec' | 'source'>[] {
  if (!release) return [{ spec: { ...spec, image: spec.image ?? '', flavor: spec.flavor ?? '' }, source }];
  return release.pods.flatMap((pod) =>
    pod.images.map(({ name: image, source, pullSecret }) => ({
      spec: { ...podTemplate(pod), image, pullSecret },
      source,
    })),
  );
}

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
      row.internal.versions.flatMap((version, index) => {
        const live = index === 0 || row.status.versions[index]?.state === 'Serving';
        return usesOf(version.spec, version).map((use) => ({ ...use, user: `function ${id}`, live }));
      }),
    ),
    ...models.flatMap(({ id, row }) =>
      templatesOfModel(state, row).map((use) => ({ ...use, user: `model ${id}`, live: true })),
    ),
    ...tasks.flatMap(({ id, row }) =>
      isFinished(row) ? [] : usesOf(row.spec, row.internal).map((use) => ({ ...use, user: `task ${id}`, live: true })),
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
