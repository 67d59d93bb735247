import type { Commit } from '../raft-view/history.js';
import type { View } from '../raft-view/view.js';
import { type Happening, happeningsOf } from './happenings.js';

/** Each project has a list of its own, so that a busy one pushes out no other's events. */
const KEPT = { project: 500, cluster: 10_000 };

/** After the event with this revision and index. */
export type Position = Pick<Happening, 'revision' | 'index'>;

function append(list: Happening[], happening: Happening, kept: number): void {
  if (list.push(happening) > kept * 1.25) list.splice(0, list.length - kept);
}

/** The latest events, in memory. They are read off the view's commits, so they cost no write. */
export class EventLog {
  readonly #all: Happening[] = [];
  /** By uid, so that a new project of an old name inherits none. */
  readonly #byProject = new Map<string, Happening[]>();

  constructor(
    private readonly view: View,
    signal: AbortSignal,
  ) {
    const { history } = view;
    for (let revision = history.floor + 1; revision <= view.revision; revision++) this.#note(history.at(revision));
    const stopListening = view.changed.listen((commit) => this.#note(commit));
    signal.addEventListener('abort', stopListening);
  }

  /** Oldest first. Without `project`, of the whole cluster. */
  of(project: string | undefined): readonly Happening[] {
    return project === undefined ? this.#all : (this.#byProject.get(this.#uidOf(project) ?? '') ?? []);
  }

  after(project: string | undefined, { revision, index }: Position): Happening[] {
    const list = this.of(project);
    const seen = list.findLastIndex(
      (each) => each.revision < revision || (each.revision === revision && each.index <= index),
    );
    return list.slice(seen + 1);
  }

  #uidOf(project: string): string | undefined {
    return this.view.get('projects', project)?.row.internal.uid;
  }

  #note(commit: Commit | undefined): void {
    if (commit?.changes.some(({ table, after }) => table === 'projects' && !after) ?? true) this.#forgetDeleted();
    // An older leader leaves no stamp. The time of such a commit is known only if it has just happened.
    const at = commit?.stamp?.at ?? (this.view.fresh ? Date.now() : undefined);
    if (!commit || at === undefined) return;
    for (const happening of happeningsOf(commit, at)) {
      append(this.#all, happening, KEPT.cluster);
      const project = happening.kind === 'Project' ? happening.name : happening.project;
      const uid = project && this.#uidOf(project);
      if (!uid) continue;
      // Those that were replayed at the start may be of an earlier project of that name.
      const isFirst = happening.kind === 'Project' && happening.type === 'Created';
      const list = (isFirst ? undefined : this.#byProject.get(uid)) ?? [];
      if (list.length === 0) this.#byProject.set(uid, list);
      append(list, happening, KEPT.project);
    }
  }

  #forgetDeleted(): void {
    const living = new Set(this.view.all('projects').map(({ row }) => row.internal.uid));
    for (const uid of this.#byProject.keys()) if (!living.has(uid)) this.#byProject.delete(uid);
  }
}
