// Part of what is in etcd: see stored.ts.

import type { Launch } from './guest.js';
import type { Blob, ImageSource } from './image-source.js';

export interface PodImage {
  name: string;
  /** A built-in image has none. */
  source?: ImageSource | undefined;
  pullSecret?: string | undefined;
}

export interface ReleasePod {
  name: string;
  /** Whether it may end, and whether its release waits for that. */
  finite: boolean;
  job: boolean;
  /** With the guest's own share of RAM. What is absent comes from the flavor. */
  requests: { vcpu?: number | undefined; ramBytes?: number | undefined; scratchBytes: number; gpu: number };
  flavor?: string | undefined;
  hostSelector: Record<string, string>;
  graceMs: number;
  /** That of its first main container is first. */
  images: PodImage[];
  /** The values that it takes from the project's Secrets. */
  secrets: { name: string; key: string }[];
}

/** A rendered chart. Its last pod is the lead, whose microVM is the pool's replica or the task's attempt. */
export interface Release {
  chart: { name: string; digest: string; blob: Blob };
  /** The `PodSpec` of each pod, sealed, and their hash. */
  specs: Blob;
  hash: string;
  pods: ReleasePod[];
  /** Of a function: where its lead listens. */
  serve?: { port: number; healthPath?: string | undefined } | undefined;
  notices: string[];
}

/** What a microVM knows of the pod that it runs. */
export interface PodRole extends Omit<NonNullable<Launch['pod']>, 'images'> {
  name: string;
  finite: boolean;
  images: PodImage[];
  specs: Blob;
  /** On the lead: why it was stopped, if another pod has failed. */
  failure?: { reason: string; exitCode?: number | undefined; console: string[] } | undefined;
}

export function isLead({ index, count }: Pick<PodRole, 'index' | 'count'>): boolean {
  return index === count - 1;
}

/** Whether it runs a pod of a release, but not the one that stands for it. */
export function isCompanion({ internal: { pod } }: { internal: { pod?: PodRole } }): boolean {
  return pod !== undefined && !isLead(pod);
}
