// The tokenizer of vocabulary.py: byte-level BPE, or SentencePiece's.

// Byte-level BPE spells each byte as a character: a visible one as itself, and the others from U+0100 on.
const isVisible = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
let hidden = 0;
const SPELLINGS = Array.from({ length: 256 }, (_, byte) => String.fromCharCode(isVisible(byte) ? byte : 256 + hidden++));
const BYTES = new Map(SPELLINGS.map((character, byte) => [character, byte]));
const [UNKNOWN, CONTROL, USER_DEFINED, BYTE] = [2, 3, 4, 6];
const utf8 = (text) => Array.from(new TextEncoder().encode(text));

export class Tokenizer {
  /** `fields` are those under `tokenizer.ggml`, and the tables are vocabulary.py's. */
  constructor(fields, { splitters, likeLlama3, endings }) {
    const { model, pre, tokens, token_type: types = [] } = fields;
    this.byteLevel = model === "gpt2";
    if (this.byteLevel ? !Object.hasOwn(splitters, pre) : model !== "llama") {
      throw new Error(`This page does not know the tokenizer ${this.byteLevel ? pre : model}.`);
    }
    Object.assign(this, { tokens, types, wholeWords: likeLlama3.includes(pre), ids: new Map(tokens.map((text, id) => [text, id])) });
    if (this.byteLevel) {
      const ranks = new Map(fields.merges.map((merge, rank) => [merge, rank]));
      this.rank = (left, right) => ranks.get(`${left} ${right}`);
      const inJavaScript = (pattern) => pattern.replaceAll("\\s", "\\p{White_Space}").replaceAll("\\S", "\\P{White_Space}");
      this.splitters = splitters[pre].map((pattern) => new RegExp(`(${inJavaScript(pattern)})`, "u"));
    } else {
      fields = { bos_token_id: 1, eos_token_id: 2, add_bos_token: true, add_space_prefix: true, ...fields };
      this.rank = (left, right) => (this.ids.has(left + right) ? -fields.scores[this.ids.get(left + right)] : undefined);
      this.prefix = fields.add_space_prefix ? "▁" : "";
    }
    this.bos = (fields.add_bos_token ?? this.wholeWords) ? fields.bos_token_id : undefined;
    this.stops = new Set([fields.eos_token_id, fields.eot_token_id, fields.eom_token_id, ...endings.map((text) => this.ids.get(text))]);
    const added = tokens.filter((text, id) => text && [UNKNOWN, CONTROL, USER_DEFINED].includes(types[id]));
    const escaped = added.sort((a, b) => b.length - a.length).map((text) => text.replace(/[^\w]/g, "\\$&"));
    this.added = new RegExp(`(${escaped.join("|") || "(?!)"})`);
  }

  encode(text) {
    const ids = text.split(this.added).flatMap((part, place) => (place % 2 ? this.ids.get(part) : part ? this.#plain(part) : []));
    return this.bos === undefined || ids[0] === this.bos ? ids : [this.bos].concat(ids);
  }

  /** Leaves out special tokens, and a last character whose bytes have not all come. */
  decode(ids) {
    const bytes = ids.flatMap((id) => {
      const [text, type] = [this.tokens[id] ?? "", this.types[id]];
      if (type === UNKNOWN || type === CONTROL) return [];
      if (type === BYTE) return parseInt(text.slice(3), 16);
      if (this.byteLevel && type !== USER_DEFINED) return Array.from(text, (character) => BYTES.get(character));
      return utf8(text.replaceAll("▁", " "));
    });
    const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes), { stream: true });
    return this.prefix ? text.replace(/^ /, "") : text;
  }

  #plain(text) {
    if (!this.byteLevel) {
      const asBytes = (piece) => utf8(piece).map((byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
      const pieces = merged(Array.from(this.prefix + text.replaceAll(" ", "▁")), this.rank);
      return pieces.flatMap((piece) => this.ids.get(piece) ?? asBytes(piece).flatMap((byte) => this.ids.get(byte) ?? []));
    }
    const words = this.splitters.reduce((parts, pattern) => parts.flatMap((part) => part.split(pattern).filter(Boolean)), [text]);
    return words.flatMap((word) => {
      const pieces = utf8(word).map((byte) => SPELLINGS[byte]);
      if (this.wholeWords && this.ids.has(pieces.join(""))) return this.ids.get(pieces.join(""));
      return merged(pieces.filter((piece) => this.ids.has(piece)), this.rank).flatMap((piece) => this.ids.get(piece) ?? []);
    });
  }
}

/** Joins the neighbours of the lowest rank, leftmost first, until none has one. A heap keeps a long word quick. */
function merged(pieces, rankOf) {
  const [next, previous, heap] = [pieces.map((_, at) => at + 1), pieces.map((_, at) => at - 1), []];
  const precedes = (a, b) => heap[a] && heap[b] && (heap[a].rank - heap[b].rank || heap[a].at - heap[b].at) < 0;
  const swap = (a, b) => ([heap[a], heap[b]] = [heap[b], heap[a]]);
  function offer(at) {
    const [left, right] = [pieces[at], pieces[next[at]]];
    const rank = left && right ? rankOf(left, right) : undefined;
    if (rank === undefined) return;
    for (let n = heap.push({ rank, at, left, right }) - 1; precedes(n, (n - 1) >> 1); n = (n - 1) >> 1) swap(n, (n - 1) >> 1);
  }
  function take() {
    swap(0, heap.length - 1);
    const best = heap.pop();
    for (let n = 0, child; precedes((child = 2 * n + (precedes(2 * n + 2, 2 * n + 1) ? 2 : 1)), n); n = child) swap(n, child);
    return best;
  }

  pieces.forEach((_, at) => offer(at));
  while (heap.length) {
    const { at, left, right } = take();
    if (pieces[at] !== left || pieces[next[at]] !== right) continue; // One of them has joined another since.
    [pieces[at], pieces[next[at]]] = [left + right, ""];
    next[at] = next[next[at]];
    previous[next[at]] = at;
    offer(previous[at]);
    offer(at);
  }
  return pieces.filter(Boolean);
}
