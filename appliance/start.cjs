// Runs weft.cjs from V8's compiled form of it, which the build makes by running this with WEFT_COMPILE set.
// If the two do not match, V8 compiles the source as usual.
const { readFileSync, writeFileSync } = require('node:fs');
const { setFlagsFromString } = require('node:v8');
const { Script } = require('node:vm');

// These have had their effect. V8 takes compiled code, Node's own too, only under the flags that it was made with.
setFlagsFromString('--max-old-space-size=0');
setFlagsFromString('--random-seed=0');

const filename = 'weft.cjs';
const compiled = `${__dirname}/weft.v8`;
const source = `(function (require) {${readFileSync(`${__dirname}/${filename}`, 'utf8')}\n})`;

if (process.env.WEFT_COMPILE) {
  setFlagsFromString('--no-lazy');
  const script = new Script(source, { filename });
  setFlagsFromString('--lazy');
  writeFileSync(compiled, script.createCachedData());
} else {
  const script = new Script(source, { filename, cachedData: readFileSync(compiled) });
  // An emulator has to translate what V8's compilers make, which costs more than it gains.
  if (process.env.WEFT_EMULATED) setFlagsFromString('--no-opt --no-maglev --no-sparkplug --liftoff-only');
  script.runInThisContext()(require);
}
