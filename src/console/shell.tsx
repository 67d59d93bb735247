// What is around every page, and which page is shown.

import type { VNode } from 'preact';
import { useEffect, useErrorBoundary, useState } from 'preact/hooks';
import type { Caller, Cluster } from '../resources/messages.js';
import { CallerContext, useApi, useCaller } from './data/context.js';
import { type Polled, usePolled } from './data/polled.js';
import { linkTo, useRoute, workloadKinds } from './data/route.js';
import type { Session } from './data/session.js';
import { Access } from './pages/access.js';
import { Capacity } from './pages/capacity.js';
import { Overview } from './pages/overview.js';
import { Reference } from './pages/reference.js';
import { Workloads } from './pages/workloads.js';
import { PageHead } from './parts/pieces.js';
import { Empty, Failure, Loaded } from './parts/states.js';
import { ThemePicker } from './parts/theme.js';
import { Workload } from './workload/page.js';

const SECTIONS = { overview: 'Overview', capacity: 'Capacity', workloads: 'Workloads', access: 'Access', api: 'API' };
const OF_A_PROJECT = ['workloads', 'access'];
const PROJECT_KEY = 'weft.project.v1';

function Staleness({ cluster: { data, error, staleSeconds, at } }: { cluster: Polled<Cluster> }): VNode | null {
  if (!data || (!error && staleSeconds === undefined)) return null;
  const seconds = Math.round((Date.now() - (at ?? 0)) / 1000) + (staleSeconds ?? 0);
  const why = error ? 'No gateway answers.' : `DC ${data.answeredBy} has lost the quorum, so changes are refused.`;
  return (
    <p class="stale">
      <span role="alert">
        <b>This view is stale.</b> {why}
      </span>{' '}
      What you see is {seconds} s old.
    </p>
  );
}

function Notice({ title, children }: { title: string; children: string }): VNode {
  return (
    <>
      <PageHead title={title} />
      <Empty>{children}</Empty>
    </>
  );
}

interface PageProps {
  steps: string[];
  project: string | undefined;
  cluster: Polled<Cluster>;
  zone: string;
}

function Page({ steps: [section = 'overview', ...rest], project, cluster, zone }: PageProps): VNode {
  const { admin } = useCaller();
  const [crash] = useErrorBoundary();
  const [, plural = 'microvms', name] = rest;
  const kind = workloadKinds.find((each) => each.plural === plural);
  if (crash) return <Failure error={crash} />;
  if (section === 'overview') return <Overview cluster={cluster} zone={zone} project={project} />;
  if (section === 'capacity') return <Capacity project={project} host={rest[0]} />;
  if (section === 'api') return <Reference />;
  if (!OF_A_PROJECT.includes(section) || !kind) return <Notice title="Not found">There is no such page.</Notice>;
  if (!project) {
    const advice = admin ? 'Make one with "weft project set NAME".' : "Ask a project's admin to add you.";
    return <Notice title="No project">{`You have a role in no project. ${advice}`}</Notice>;
  }
  if (section === 'access') return <Access project={project} />;
  return name ? <Workload kind={kind} project={project} name={name} /> : <Workloads kind={kind} project={project} />;
}

/** The one in the URL; or else the last one that was shown. */
function useProject(named: string | undefined, known: readonly string[]): [string | undefined, (name: string) => void] {
  const [last, setLast] = useState(localStorage.getItem(PROJECT_KEY));
  const remember = (name: string): void => {
    localStorage.setItem(PROJECT_KEY, name);
    setLast(name);
  };
  useEffect(() => (named ? remember(named) : undefined), [named]);
  const usual = [last, 'default'].find((each) => each && known.includes(each)) ?? known[0];
  return [named ?? usual, remember];
}

export function Shell({ session }: { session: Session }): VNode {
  const api = useApi();
  const steps = useRoute();
  const [section = 'overview', named, plural] = steps;
  const cluster = usePolled<Cluster>('/api/v1/cluster', 1000, 'always');
  const caller = usePolled<Caller>('/api/v1/whoami', 3000);
  const projects = Object.keys(caller.data?.projects ?? {});
  const inProject = OF_A_PROJECT.includes(section);
  const [project, remember] = useProject(inProject ? named : undefined, projects);
  useEffect(() => cluster.data && api.learnGateways(cluster.data), [api, cluster.data]);
  const choose = (name: string): void => (inProject ? location.assign(linkTo(section, name, plural)) : remember(name));
  return (
    <>
      <button type="button" class="skip" onClick={() => document.querySelector('h1')?.focus()}>
        Skip to the page
      </button>
      <header>
        <span class="brand">
          <img src="/console/icon.svg" alt="" /> Weft
        </span>
        <nav aria-label="Sections">
          {Object.entries(SECTIONS).map(([name, title]) => (
            <a
              key={name}
              href={linkTo(name, OF_A_PROJECT.includes(name) ? project : undefined)}
              aria-current={name === section ? 'page' : undefined}
            >
              {title}
            </a>
          ))}
        </nav>
        {project && (
          <label>
            Project{' '}
            <select value={project} onChange={({ currentTarget }) => choose(currentTarget.value)}>
              {[...new Set([...projects, project])].map((name) => (
                <option key={name}>{name}</option>
              ))}
            </select>
          </label>
        )}
        <ThemePicker />
        <span class="user">{caller.data?.email ?? caller.data?.user}</span>
        <button type="button" onClick={() => session.end()}>
          Sign out
        </button>
      </header>
      <Staleness cluster={cluster} />
      <main>
        <Loaded what="your roles" reading={caller.data ? { data: caller.data } : caller}>
          {(who) => (
            <CallerContext.Provider value={who}>
              <Page
                key={inProject ? `${project} ${steps}` : section}
                steps={steps}
                project={project}
                cluster={cluster}
                zone={session.cluster.zone}
              />
            </CallerContext.Provider>
          )}
        </Loaded>
      </main>
    </>
  );
}
