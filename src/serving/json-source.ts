/** The text of a member of the object that `json` is known to be. Of two with one name, the last counts, as in JSON.parse. */
export function sourceOfMember(json: string, name: string): string | undefined {
  let found: string | undefined;
  let key: unknown;
  let from = 0;
  for (let at = 0, depth = 0; at < json.length; at++) {
    const char = json[at];
    if (char === '"') {
      const start = at;
      for (at++; at < json.length && json[at] !== '"'; at++) if (json[at] === '\\') at++;
      key ??= JSON.parse(json.slice(start, at + 1));
    } else if (char === '{' || char === '[') depth++;
    else if (depth > 1) {
      if (char === '}' || char === ']') depth--;
    } else if (char === ':') from = at + 1;
    else if (char === ',' || char === '}') {
      if (key === name) found = json.slice(from, at).trim();
      key = undefined;
    }
  }
  return found;
}
