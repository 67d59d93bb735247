export function lastLines(bytes: Buffer, count: number): Buffer {
  let start = bytes.at(-1) === 0x0a ? bytes.length - 1 : bytes.length;
  for (let line = 0; line < count && start >= 0; line++) start = start === 0 ? -1 : bytes.lastIndexOf(0x0a, start - 1);
  return count === 0 ? Buffer.alloc(0) : bytes.subarray(start + 1);
}
