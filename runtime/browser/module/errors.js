/** The base of every error that deg throws on purpose. */
export class DegError extends Error {
  name = "DegError";
}

/** An argument that does not fit the kernel, or a call for which no variant was built. Nothing has been written. */
export class ArgumentError extends DegError {
  name = "ArgumentError";
}

/** WebGPU is missing, cannot do what was asked, or failed. */
export class BackendError extends DegError {
  name = "BackendError";
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {readonly unknown[]} items */
export const listed = (items) => `[${items.join(", ")}]`;

/** @param {number} bytes */
export const mebibytes = (bytes) => `${+(bytes / 2 ** 20).toFixed(1)} MiB`;

/** Names a value for a message. @param {unknown} value */
export function shown(value) {
  if (typeof value === "string") return JSON.stringify(value);
  return Object(value) === value ? `an instance of ${Object(value).constructor?.name ?? "Object"}` : String(value);
}
