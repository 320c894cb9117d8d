// Scopes, which free the tensors that a function makes and does not return.

import { ArgumentError, shown } from "./errors.js";
import { Storage } from "./memory.js";

export class Scopes {
  /** @type {Set<Storage>[]} What each open scope has made, innermost last. */
  #open = [];

  /** Gives a new tensor to the innermost scope. @template {{ storage: Storage }} T @param {T} tensor */
  own(tensor) {
    this.#open.at(-1)?.add(tensor.storage);
    return tensor;
  }

  /** @template Result @param {() => Result} calls */
  run(calls) {
    if (typeof calls !== "function") throw new ArgumentError(`scope() takes a function, not ${shown(calls)}`);
    // Once it had waited, its tensors could not be told from those of other tasks.
    if (Object(calls)[Symbol.toStringTag] === "AsyncFunction") {
      throw new ArgumentError("scope() takes a function that is not async; return `x.read()`, and await the scope");
    }
    /** @type {Set<Storage>} */
    const made = new Set();
    this.#open.push(made);
    try {
      const result = calls();
      for (const storage of storagesIn(result)) if (made.delete(storage)) this.#open.at(-2)?.add(storage);
      return result;
    } finally {
      this.#open.pop();
      for (const storage of made) storage.free();
    }
  }
}

/** Those behind the tensors in a value, at any depth of arrays, maps, sets and objects. @param {unknown} value */
function* storagesIn(value) {
  const found = new Set([value]);
  for (const one of found) {
    if (typeof one !== "object" || !one || ArrayBuffer.isView(one)) continue;
    if ("storage" in one && one.storage instanceof Storage) yield one.storage;
    else for (const part of one instanceof Map || one instanceof Set ? one.values() : Object.values(one)) found.add(part);
  }
}
