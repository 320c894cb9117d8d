// Copies a GGUF file's weights to the device, one at a time, in the shapes that layers.py gives them.

const FLOATS = {
  f32: (buffer) => new Float32Array(buffer),
  f16: (buffer) => new Float16Array(buffer),
  bf16: (buffer) => new Float32Array(Uint32Array.from(new Uint16Array(buffer), (bits) => bits << 16).buffer),
};

export class Weights {
  owned = [];
  #unread;

  /** `progress` hears of each tensor's bytes. */
  constructor(deg, tensors, dtype, progress) {
    Object.assign(this, { deg, tensors, dtype, progress });
    this.#unread = new Set(tensors.keys());
  }

  has = (name) => this.tensors.has(name);

  /** The rows of these tensors, which have one format, one after another for each expert. Floats become `dtype`. */
  async upload(names, dtype = this.dtype) {
    const parts = names.map((name) => this.#find(name));
    const { format, shape: first } = parts[0];
    const [axis, experts] = first.length === 3 ? [1, first[0]] : [0, 1];
    const shape = first.with(axis, parts.reduce((rows, part) => rows + part.shape[axis], 0));
    const piece = ({ blob }, expert) => blob.slice((blob.size / experts) * expert, (blob.size / experts) * (expert + 1));
    const pieces = Array.from({ length: experts }, (_, expert) => parts.map((part) => piece(part, expert)));
    const buffer = await new Blob(pieces.flat()).arrayBuffer();
    const data = format === dtype || !FLOATS[format] ? buffer : FLOATS[format](buffer);
    this.owned.push(FLOATS[format] ? this.deg.tensor(data, shape, dtype) : this.deg.packed(data, shape, format));
    await this.deg.synchronize();
    this.progress(buffer.byteLength);
    return this.owned.at(-1);
  }

  isPacked = (name) => !FLOATS[this.#find(`${name}.weight`).format];

  matrix = (name) => this.upload([`${name}.weight`]);

  norm = (...names) => this.upload(names.map((name) => `${name}.weight`), "f32");

  /** Pairs of a matrix and its bias. Neighbours in one format are one product. */
  async linear(...names) {
    const format = (name) => this.#find(`${name}.weight`).format;
    const parts = [];
    while (names.length) {
      const end = names.findIndex((name) => format(name) !== format(names[0]));
      const group = names.splice(0, end < 0 ? names.length : end);
      const join = (kind) => this.upload(group.map((name) => `${name}.${kind}`));
      parts.push([await join("weight"), this.has(`${group[0]}.bias`) ? await join("bias") : undefined]);
    }
    return parts;
  }

  async numbers(name) {
    const { format, blob } = this.#find(name);
    return FLOATS[format](await blob.arrayBuffer());
  }

  refuseUnread() {
    for (const name of this.#unread) throw new Error(`The file has a tensor that this page would leave out: ${name}.`);
  }

  free() {
    for (const tensor of this.owned.splice(0)) tensor.free();
    this.deg.trim();
  }

  #find(name) {
    if (!this.has(name)) throw new Error(`The file has no ${name}.`);
    this.#unread.delete(name);
    return this.tensors.get(name);
  }
}
