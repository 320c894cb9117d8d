// Keeps models in the browser's cache: the site's, and the last one that was chosen from disk.

const open = () => caches.open(`deg models of ${new URL(".", location).pathname}`);

/** A `File`, if one is kept in this place, at this version. */
export async function kept(place, version = "") {
  const response = await open().then((cache) => cache.match(place)).catch(() => null);
  if (response?.headers.get("version") !== version) return null;
  return new File([await response.blob()], decodeURIComponent(response.headers.get("name")));
}

/** Gives whether the browser had room for it. */
export function keep(place, file, version = "") {
  const response = new Response(file, { headers: { version, name: encodeURIComponent(file.name) } });
  return open().then((cache) => cache.put(place, response)).then(() => true, () => false);
}

export const forget = (place) => open().then((cache) => cache.delete(place)).catch(() => false);

export async function fetched(url, options) {
  const failure = (cause) => new Error(`${url} could not be fetched: ${cause}`);
  const response = await fetch(url, options).catch((error) => Promise.reject(failure(error.message)));
  if (!response.ok) throw failure(`HTTP ${response.status}`);
  return response;
}

/** A `File` of `size` bytes. `arrived` hears how many have come. */
export async function download(url, size, arrived, signal) {
  let count = 0;
  const counter = new TransformStream({
    transform(part, stream) {
      arrived((count += part.length));
      stream.enqueue(part);
    },
  });
  const { body } = await fetched(url, { signal, cache: "no-store" });
  const blob = await new Response(body.pipeThrough(counter)).blob().catch(() => null);
  if (blob?.size !== size) throw new Error(`${url} has ${count} bytes, and should have ${size}`);
  return new File([blob], url);
}
