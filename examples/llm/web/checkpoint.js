// Fetches a checkpoint's files, and finds the tensors in a safetensors file.

/** A file's bytes. With its `size`, they go straight into one array, and `arrived` hears of each part. */
export async function download(url, size, arrived) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} could not be fetched: HTTP ${response.status}`);
  if (size === undefined) return new Uint8Array(await response.arrayBuffer());
  const bytes = new Uint8Array(size);
  const reader = response.body.getReader();
  let filled = 0;
  for (let part; (part = (await reader.read()).value); filled += part.length) {
    if (filled + part.length <= size) bytes.set(part, filled);
    arrived(part.length);
  }
  if (filled !== size) throw new Error(`${url} has ${filled} bytes, and should have ${size}`);
  return bytes;
}

/** Pairs of a name and its `{ shape, bytes }`. The file is a header's length, the header as JSON, and the data. */
export function readWeights(file) {
  const dataStart = 8 + Number(new DataView(file.buffer).getBigUint64(0, true));
  const { __metadata__, ...tensors } = JSON.parse(new TextDecoder().decode(file.subarray(8, dataStart)));
  return Object.entries(tensors).map(([name, { shape, data_offsets: [start, end] }]) => [
    name,
    { shape, bytes: file.subarray(dataStart + start, dataStart + end) },
  ]);
}
