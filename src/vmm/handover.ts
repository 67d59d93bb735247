// How QEMU gets at a guest's files: by their paths, or as descriptors that the jailer opened for it.

/** Each gives the text for QEMU's arguments. */
export interface Handover {
  /** For a whole argument, such as -kernel's. */
  image(path: string): string;
  /** Options of -drive. */
  disk(path: string, readOnly: boolean): string;
  /** Options of a -chardev. */
  log(path: string): string;
  socket(path: string): string;
  /** Options of a -netdev of the type stream. */
  stream(path: string, listens: boolean): string;
  /** The value of -netdev. */
  netdev(link: { netdev: string; tap?: string }): string;
  /** Arguments that the text given so far depends on. */
  args(): string[];
}

/** In a QEMU option, a comma ends the value unless it is doubled. */
export function optionValue(text: string): string {
  return text.replaceAll(',', ',,');
}

export const byPath: Handover = {
  image: (path) => path,
  disk: (path) => `file=${optionValue(path)}`,
  log: (path) => `path=${optionValue(path)}`,
  socket: (path) => `path=${optionValue(path)}`,
  stream: (path) => `addr.type=unix,addr.path=${optionValue(path)}`,
  netdev: ({ netdev }) => netdev,
  args: () => [],
};

/** Above those that shells can name, since QEMU may be behind a script. */
const FIRST_DESCRIPTOR = 20;

/** QEMU's user then owns no file, and can open none of the node's by name. */
export class ByDescriptor implements Handover {
  /** For the jailer. */
  readonly steps: string[] = [];
  readonly #sets: number[] = [];
  #next = FIRST_DESCRIPTOR;

  image(path: string): string {
    return `/proc/self/fd/${this.#open('share', path)}`;
  }

  disk(path: string, readOnly: boolean): string {
    // Otherwise QEMU first opens it read-only, and the set has no such descriptor.
    return `auto-read-only=off,file=${this.#set(readOnly ? 'read' : 'write', path)}`;
  }

  log(path: string): string {
    return `path=${this.#set('append', path)}`;
  }

  socket(path: string): string {
    return `fd=${this.#open('listen', path)}`;
  }

  stream(path: string, listens: boolean): string {
    return `addr.type=fd,addr.str=${this.#open(listens ? 'listen' : 'dial', path)}`;
  }

  netdev({ netdev, tap }: { netdev: string; tap?: string }): string {
    return tap === undefined ? netdev : `tap,id=net,fd=${this.#open('tap', tap)}`;
  }

  args(): string[] {
    return this.#sets.flatMap((fd) => ['-add-fd', `fd=${fd},set=${fd}`]);
  }

  #open(step: string, path: string): number {
    this.steps.push(step, String(this.#next), path);
    return this.#next++;
  }

  #set(step: string, path: string): string {
    const fd = this.#open(step, path);
    this.#sets.push(fd);
    return `/dev/fdset/${fd}`;
  }
}
