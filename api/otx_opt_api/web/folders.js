// A folder as one tar file, which is what the service takes. The files themselves are read only as they are sent.

const BLOCK = 512;
const encode = (text) => new TextEncoder().encode(text);
const padding = (size) => new Uint8Array(-size & (BLOCK - 1));

function header(size, kind) {
  const block = new Uint8Array(BLOCK);
  const put = (place, text) => block.set(encode(text), place);
  put(0, "entry");
  put(100, "0000755");
  put(124, size.toString(8).padStart(11, "0"));
  put(148, " ".repeat(8));
  put(156, kind);
  put(257, "ustar\x0000");
  put(148, `${block.reduce((sum, byte) => sum + byte).toString(8).padStart(6, "0")}\0`);
  return block;
}

/** A pax record holds a path of any length, and begins with its own length. */
function pathRecord(path) {
  const rest = encode(` path=${path}\n`).length;
  return encode(`${rest + String(rest + String(rest).length).length} path=${path}\n`);
}

/** `entries` are pairs of a path and a file, or null for a folder. Hidden files may be private, and stay behind. */
export function asTar(entries) {
  const parts = entries
    .filter(([path]) => !path.includes("/."))
    .flatMap(([path, file]) => {
      const record = pathRecord(path);
      const content = file ? [header(file.size, "0"), file, padding(file.size)] : [header(0, "5")];
      return [header(record.length, "x"), record, padding(record.length), ...content];
    });
  const [path] = entries.find(([each]) => /^[^/]*\.xml$/i.test(each)) ?? entries[0];
  return new File([...parts, new Uint8Array(2 * BLOCK)], path.split("/")[0]);
}

export async function entriesOf(entry) {
  const path = entry.fullPath.slice(1);
  if (entry.isFile) return [[path, await new Promise((...ends) => entry.file(...ends))]];
  const reader = entry.createReader();
  let found = [[path, null]];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    found = found.concat(...(await Promise.all(some.map(entriesOf))));
  }
  return found;
}
