// Keeps work in the order of the calls while pipelines compile, and catches the device's errors.
//
// WebGPU reports a failure late, and lets later work go on with zeros. So each piece of work has an outcome, which
// passes to the memory that it writes and on to whatever is computed from that. Reading memory waits for its outcome.

import { BackendError, DegError, messageOf } from "./errors.js";

/** @typedef {Promise<DegError | null>} Outcome The first error, or null. It never rejects. */

/** @type {Outcome} */
export const FINE = Promise.resolve(null);

/** @type {GPUErrorFilter[]} */
const FILTERS = ["out-of-memory", "validation", "internal"];

/** @param {Iterable<Outcome>} outcomes @returns {Outcome} */
export async function firstError(outcomes) {
  return (await Promise.all(new Set(outcomes))).find(Boolean) ?? null;
}

/** @param {Outcome} outcome */
export async function ensure(outcome) {
  const error = await outcome;
  if (error) throw error;
}

export class Queue {
  /** @type {BackendError | null} */
  #lost = null;
  #waiting = 0;
  /** @type {Promise<unknown>} Resolves once the last deferred work has been handed to the device. */
  #tail = FINE;
  /** Of all the work since the last `synchronize`. */
  #unreported = FINE;

  /** @param {GPUDevice} device */
  constructor(device) {
    this.device = device;
    device.lost.then((info) => {
      this.#lost = new BackendError(`the GPU device was lost (${info.reason}): ${info.message} Call load() again.`);
    });
  }

  /** Whether new work would have to wait its turn. */
  get busy() {
    return this.#waiting > 0;
  }

  ensureAlive() {
    if (this.#lost) throw this.#lost;
  }

  /** Runs `work` now, out of turn. @param {string} what @param {() => void} work @returns {Outcome} */
  attempt(what, work) {
    const failed = (/** @type {string} */ why) => new BackendError(`${what} failed: ${why}`);
    const outcomes = [];
    for (const filter of FILTERS) this.device.pushErrorScope(filter);
    try {
      work();
    } catch (error) {
      outcomes.push(Promise.resolve(failed(messageOf(error))));
    }
    for (const filter of FILTERS.toReversed()) {
      const popped = this.device.popErrorScope();
      outcomes.push(
        popped.then(
          (error) => error && failed(`${filter} error: ${error.message}`),
          (error) => this.#lost ?? failed(messageOf(error)),
        ),
      );
    }
    return firstError(outcomes);
  }

  /**
   * Runs `work` after all earlier work, and after `needs` unless that fails. If nothing is waiting, that is now.
   * @param {string} what @param {() => void} work @param {Outcome | null} [needs] @returns {Outcome}
   */
  enqueue(what, work, needs = null) {
    let outcome = FINE;
    if (needs || this.busy) {
      this.#waiting++;
      this.#tail = Promise.all([needs, this.#tail]).then(([error]) => {
        this.#waiting--;
        // In an array, so that the next work does not wait for the device's answer.
        return [error ?? this.attempt(what, work)];
      });
      outcome = /** @type {Promise<Outcome[]>} */ (this.#tail).then(([result]) => result);
    } else {
      outcome = this.attempt(what, work);
    }
    this.#unreported = firstError([this.#unreported, outcome]);
    return outcome;
  }

  /** @param {(encoder: GPUCommandEncoder) => void} encode */
  submit(encode) {
    const encoder = this.device.createCommandEncoder();
    encode(encoder);
    this.device.queue.submit([encoder.finish()]);
  }

  async flush() {
    await this.#tail;
  }

  async synchronize() {
    const outcome = this.#unreported;
    this.#unreported = FINE;
    await ensure(outcome);
    await this.finish("waiting for the device", this.device.queue.onSubmittedWorkDone());
  }

  /**
   * Waits for the device, which may answer that it has been lost.
   * @param {string} what @param {Promise<unknown>} done
   */
  async finish(what, done) {
    try {
      await done;
    } catch (error) {
      // The news of a loss can come a moment after the failure that it causes.
      await Promise.race([this.device.lost, new Promise((resolve) => setTimeout(resolve, 100))]);
      throw this.#lost ?? new BackendError(`${what} failed: ${messageOf(error)}`);
    }
    this.ensureAlive();
  }
}
