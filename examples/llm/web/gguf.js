// Reads a GGUF file's fields, and finds its tensors. A tensor's bytes stay in the file until they are asked for.

const NUMBERS = { 0: "Uint8", 1: "Int8", 2: "Uint16", 3: "Int16", 4: "Uint32", 5: "Int32", 6: "Float32", 7: "Uint8", 10: "BigUint64", 11: "BigInt64", 12: "Float64" };
const [U32, STRING, ARRAY, U64] = [4, 8, 9, 10];

/** `kinds` has each type's name, and the values and bytes of its block, by its number. */
export async function readGguf(file, kinds) {
  // Nothing says how long the header is.
  for (let size = 2 ** 20; ; size *= 4) {
    try {
      return parse(new DataView(await file.slice(0, size).arrayBuffer()), file, kinds);
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
      if (size >= Math.min(file.size, 2 ** 28)) throw new Error(`${file.name} is cut short, or its header is damaged.`);
    }
  }
}

function parse(view, file, kinds) {
  const text = new TextDecoder("utf-8", { ignoreBOM: true });
  let at = 0;
  function list(count, item) {
    if (count > view.byteLength - at) throw new RangeError();
    return Array.from({ length: count }, item);
  }
  function read(type) {
    if (type === STRING) {
      const length = read(U64);
      return text.decode(new Uint8Array(view.buffer, (at += length) - length, length));
    }
    if (type === ARRAY) {
      const inner = read(U32);
      return list(read(U64), () => read(inner));
    }
    if (!NUMBERS[type]) throw new Error(`${file.name} has a field of the unknown type ${type}.`);
    const value = Number(view[`get${NUMBERS[type]}`](at, true));
    at += NUMBERS[type].match(/\d+/) / 8;
    return value;
  }

  if (read(U32) !== 0x46554747 || ![2, 3].includes(read(U32))) throw new Error(`${file.name} is not a GGUF file.`);
  const [tensorCount, fieldCount] = [read(U64), read(U64)];
  const fields = new Map(list(fieldCount, () => [read(STRING), read(read(U32))]));
  const entries = list(tensorCount, () => [read(STRING), list(read(U32), () => read(U64)).reverse(), read(U32), read(U64)]);
  const alignment = fields.get("general.alignment") || 32;
  const start = Math.ceil(at / alignment) * alignment;
  const tensors = new Map();
  for (const [name, shape, kind, offset] of entries) {
    if (!kinds[kind]) throw new Error(`${name} in ${file.name} is in a format that deg lacks, number ${kind}.`);
    const [format, values, bytes] = kinds[kind];
    const end = start + offset + (shape.reduce((a, b) => a * b, 1) / values) * bytes;
    if (end > file.size) throw new Error(`${file.name} is cut short: it has ${file.size} bytes, and needs at least ${end}.`);
    tensors.set(name, { shape, format, blob: file.slice(start + offset, end) });
  }
  return { fields, tensors };
}

/** The fields that begin with a prefix, without it. */
export function under(prefix, fields) {
  const found = [...fields].filter(([name]) => name.startsWith(prefix));
  return Object.fromEntries(found.map(([name, value]) => [name.slice(prefix.length), value]));
}
