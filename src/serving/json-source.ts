// Works on the text of a JSON object, so that what is passed on keeps every digit. Unless said, the text is known to be valid.

interface MemberSource {
  name: string;
  /** Where its name begins, where its value does, and where that ends. */
  start: number;
  valueStart: number;
  end: number;
}

function closingQuote(json: string, opening: number): number {
  for (let at = json.indexOf('"', opening + 1); at >= 0; at = json.indexOf('"', at + 1)) {
    let backslashes = 0;
    while (json[at - 1 - backslashes] === '\\') backslashes++;
    if (backslashes % 2 === 0) return at;
  }
  return json.length;
}

function stringAt(json: string, opening: number, closing: number): string {
  const text = json.slice(opening + 1, closing);
  return text.includes('\\') ? JSON.parse(`"${text}"`) : text;
}

/** Undefined if the text is not valid. */
export function jsonOf(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** What parsing would make, counted without making it. Here the text need not be valid. */
export function extentOf(json: string): { depth: number; parts: number; commas: number } {
  let depth = 0;
  let parts = 0;
  let commas = 0;
  for (let at = 0, level = 0; at < json.length; at++) {
    const char = json[at];
    if (char === ',') commas++;
    else if (char === '}' || char === ']') level--;
    else if (char === '"' || char === '{' || char === '[') {
      parts++;
      if (char === '"') at = closingQuote(json, at);
      else depth = Math.max(depth, ++level);
    }
  }
  return { depth, parts, commas };
}

function membersOf(json: string): MemberSource[] {
  const members: MemberSource[] = [];
  let member: MemberSource | undefined;
  for (let at = 0, depth = 0; at < json.length; at++) {
    const char = json[at];
    if (char === '"') {
      const start = at;
      at = closingQuote(json, at);
      member ??= { name: stringAt(json, start, at), start, valueStart: 0, end: 0 };
    } else if (char === '{' || char === '[') depth++;
    else if (depth > 1) {
      if (char === '}' || char === ']') depth--;
    } else if (member && char === ':') member.valueStart = at + 1;
    else if (member && (char === ',' || char === '}')) {
      member.end = at;
      members.push(member);
      member = undefined;
    }
  }
  return members;
}

/** Of two with one name, the last counts, as in JSON.parse. */
export function sourceOfMember(json: string, name: string): string | undefined {
  const member = membersOf(json).findLast((each) => each.name === name);
  return member && json.slice(member.valueStart, member.end).trim();
}

/** The object with `edits` as its last members. Go's parser ignores letter case, so every namesake of theirs goes. */
export function withMembers(json: Buffer, edits: Readonly<Record<string, unknown>>): Buffer {
  const edited = Object.keys(edits).map((name) => name.toLowerCase());
  // In Latin-1 each byte is one character, and no byte of a longer UTF-8 character looks like punctuation.
  const text = json.toString('latin1');
  let head = '{';
  for (const { name, start, end } of membersOf(text))
    if (!edited.includes(name.toLowerCase())) head += `${text.slice(start, end)},`;
  const tail = JSON.stringify(edits).slice(1);
  const whole = Buffer.allocUnsafe(head.length + Buffer.byteLength(tail));
  whole.write(tail, whole.write(head, 'latin1'));
  return whole;
}
