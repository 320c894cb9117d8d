// Byte-level BPE, from a tokenizer.json of GPT-2's or SmolLM2's kind.

const WORDS = /'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+/gu;

// The vocabulary spells each byte as a character: a visible one as itself, and the others from U+0100 on.
const isVisible = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
let hidden = 0;
const SPELLINGS = Array.from({ length: 256 }, (_, byte) => String.fromCharCode(isVisible(byte) ? byte : 256 + hidden++));
const BYTES = new Map(SPELLINGS.map((character, byte) => [character, byte]));

export class Tokenizer {
  constructor({ model, added_tokens: added, normalizer, pre_tokenizer: splitter }) {
    const stages = (splitter?.pretokenizers ?? [splitter]).map((stage) => stage?.type).join();
    if (model.type !== "BPE" || normalizer || !["ByteLevel", "Digits,ByteLevel"].includes(stages)) {
      throw new Error("This page reads only byte-level BPE tokenizers, such as SmolLM2's.");
    }
    this.splitsDigits = stages.startsWith("Digits");
    this.ids = new Map(Object.entries(model.vocab));
    this.pieces = new Map([...this.ids].map(([piece, id]) => [id, piece]));
    this.ranks = new Map(model.merges.map((merge, rank) => [[merge].flat().join(" "), rank]));
    this.added = new Map(added.map((token) => [token.content, token.id]));
    for (const token of added) if (token.special) this.pieces.delete(token.id);
    const escaped = added.map((token) => token.content.replace(/[^\w]/g, "\\$&"));
    this.addedPattern = new RegExp(`(${escaped.join("|") || "(?!)"})`);
  }

  encode(text) {
    return text.split(this.addedPattern).flatMap((part) => {
      if (this.added.has(part)) return [this.added.get(part)];
      const runs = this.splitsDigits ? part.split(/(\p{N})/u) : [part];
      return runs.flatMap((run) => run.match(WORDS) ?? []).flatMap((word) => this.#merged(word));
    });
  }

  /** Leaves out special tokens, and a last character whose bytes have not all come. */
  decode(ids) {
    const spelt = ids.map((id) => this.pieces.get(id) ?? "").join("");
    return new TextDecoder().decode(Uint8Array.from(spelt, (character) => BYTES.get(character)), { stream: true });
  }

  #merged(word) {
    const bytes = new TextEncoder().encode(word);
    const pieces = Array.from(bytes, (byte) => SPELLINGS[byte]).filter((piece) => this.ids.has(piece));
    for (;;) {
      const ranks = pieces.slice(1).map((piece, at) => this.ranks.get(`${pieces[at]} ${piece}`) ?? Infinity);
      const best = Math.min(...ranks);
      if (best === Infinity) return pieces.map((piece) => this.ids.get(piece));
      const at = ranks.indexOf(best);
      pieces.splice(at, 2, pieces[at] + pieces[at + 1]);
    }
  }
}
