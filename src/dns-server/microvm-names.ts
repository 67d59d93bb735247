/** Where a microVM that has a name runs. */
export interface Place {
  host: string | undefined;
  ports: readonly { guest: number; host: number }[];
}

/** Rows by their ids. One that has no value is gone. */
export interface NameChanges {
  hosts: [id: string, address: string | undefined][];
  microVms: [id: string, place: Place | undefined][];
}

/** As much of the cluster's state as the zone shows. No question or change takes longer as it grows. */
export class MicroVmNames {
  readonly #addresses = new Map<string, string>();
  /** A project is here only while it has a microVM with a name. */
  readonly #projects = new Map<string, Map<string, Place>>();

  get isEmpty(): boolean {
    return this.#projects.size === 0;
  }

  hasProject(project: string): boolean {
    return this.#projects.has(project);
  }

  placeOf(project: string, name: string): Place | undefined {
    return this.#projects.get(project)?.get(name);
  }

  addressOf(host: string): string | undefined {
    return this.#addresses.get(host);
  }

  apply({ hosts, microVms }: NameChanges): void {
    for (const [id, address] of hosts) {
      if (address) this.#addresses.set(id, address);
      else this.#addresses.delete(id);
    }
    for (const [id, place] of microVms) {
      const [project = '', name = ''] = id.split('/');
      const places = this.#projects.get(project) ?? new Map<string, Place>();
      if (place) this.#projects.set(project, places.set(name, place));
      else if (places.delete(name) && places.size === 0) this.#projects.delete(project);
    }
  }
}
