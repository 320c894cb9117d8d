// Loads a model from the site, the cache or the disk, and streams the forks of each prompt into the page.

import { ArgumentError, load } from "./generated/wgsl/deg.js";
import { readGguf, under } from "./gguf.js";
import { configOf, Model } from "./model.js";
import { download, fetched, forget, keep, kept } from "./storage.js";
import { Tokenizer } from "./tokenizer.js";
import { Weights } from "./weights.js";

const element = (id) => document.getElementById(id);
let deg, site, loaded;

function say(text, kind = "quiet") {
  Object.assign(element("status"), { textContent: text, className: kind });
}

function show(doing, value, max) {
  Object.assign(element("progress"), { hidden: false, max, value });
  say(`${doing}: ${(value / 1e6).toFixed(1)} of ${(max / 1e6).toFixed(1)} MB`);
}

/** The model in use stays until the new file's header has been accepted. */
async function open(file, signal) {
  const { fields, tensors } = await readGguf(file, site.kinds);
  const [config, tokenizer] = [configOf(fields), new Tokenizer(under("tokenizer.ggml.", fields), site)];
  const unbuilt = (what) => new Error(`This site was built without the ${what} of ${file.name}. Build it with --also and that file.`);
  const template = site.templates.find(({ source }) => source === (fields.get("tokenizer.chat_template") ?? null));
  if (!template) throw unbuilt("chat template");
  loaded?.weights.free();
  loaded = undefined;
  let done = 0;
  const weights = new Weights(deg, tensors, site.dtype, (bytes) => {
    signal.throwIfAborted();
    show(`Loading ${file.name}`, (done += bytes), file.size);
  });
  try {
    const model = await Model.load(deg, config, weights);
    model.check();
    loaded = { model, weights, tokenizer, template };
  } catch (error) {
    weights.free();
    console.warn(error);
    throw error instanceof ArgumentError ? unbuilt("kernels for the sizes or formats") : error;
  }
}

/** Opens the file that was just chosen, or else the one chosen before, or else the site's. */
async function choose(picked, signal) {
  const own = picked ?? (await kept("chosen"));
  element("forget").hidden = !own;
  const stored = own ?? (await kept("site", site.version));
  const arrived = (bytes) => show("Downloading the model", bytes, site.bytes);
  const file = stored ?? (await download(site.file, site.bytes, arrived, signal));
  await open(file, signal);
  element("name").textContent = `${own?.name ?? site.name} on deg`;
  const isKept = picked ? await keep("chosen", file) : stored || (await keep("site", file, site.version));
  say(isKept ? "Ready." : "Ready. The browser has no room to keep this model for the next visit.");
}

function newAnswer(fork) {
  const [section, title, text] = ["section", "h2", "p"].map((tag) => document.createElement(tag));
  title.textContent = `Fork ${fork + 1}`;
  section.append(title, text);
  element("answers").append(section);
  return { text, tokens: [], ended: false };
}

async function generate(signal) {
  const { model, tokenizer, template } = loaded;
  const ids = ["forks", "tokens", "temperature", "topK", "topP", "minP"];
  const { forks, tokens: steps, ...sampling } = Object.fromEntries(ids.map((id) => [id, element(id).valueAsNumber]));
  const { value: message } = element("message");
  const prompt = tokenizer.encode(template.around.join(template.trims ? message.trim() : message));
  const firstSeed = Math.floor(Math.random() * 2 ** 30);
  element("answers").replaceChildren();
  const answers = Array.from({ length: forks }, (_, fork) => newAnswer(fork));
  const seeds = answers.map((_, fork) => firstSeed + fork);

  let [count, began] = [0, 0];
  function onRead(share) {
    began = performance.now();
    say(`Reading ${prompt.length} tokens: ${Math.floor(100 * share)}%`);
  }
  onRead(0);
  for await (const tokens of model.generate(prompt, { ...sampling, seeds, steps, onRead, signal })) {
    for (const [fork, answer] of answers.entries()) {
      if (answer.ended) continue;
      answer.tokens.push(tokens[fork]);
      answer.text.textContent = tokenizer.decode(answer.tokens);
      answer.ended = tokenizer.stops.has(tokens[fork]);
      count++;
    }
    say(`${count} tokens, ${((1000 * count) / (performance.now() - began)).toFixed(1)} a second`);
    if (answers.every((answer) => answer.ended)) break;
  }
  if (!count) say("Stopped.");
}

let [running, stopper] = [Promise.resolve(), new AbortController()];

/** Stops the job that is running, and then runs this one. */
function start(job) {
  stopper.abort();
  const { signal } = (stopper = new AbortController());
  element("go").disabled = true;
  element("stop").hidden = job !== generate;
  running = running.then(async () => {
    await job(signal).catch((error) => signal.aborted || say(error.message, "error"));
    if (signal !== stopper.signal) return;
    element("go").disabled = !loaded;
    element("stop").hidden = element("progress").hidden = true;
  });
}

element("stop").onclick = () => stopper.abort();
element("file").onchange = ({ target: { files: [file] } }) => file && start((signal) => choose(file, signal));
element("forget").onclick = () => {
  element("file").value = "";
  start((signal) => forget("chosen").then(() => choose(undefined, signal)));
};
element("form").onsubmit = (event) => {
  event.preventDefault();
  start(generate);
};
start(async (signal) => {
  [deg, site] = await Promise.all([load(), fetched("model.json", { cache: "no-cache" }).then((response) => response.json())]);
  element("file").disabled = false;
  await choose(undefined, signal);
});
