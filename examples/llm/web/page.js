// Loads the model, and streams the forks of each prompt into the page.

import { download, readWeights } from "./checkpoint.js";
import { load } from "./generated/wgsl/deg.js";
import { Model } from "./model.js";
import { Tokenizer } from "./tokenizer.js";

const element = (id) => document.getElementById(id);

function say(text, kind = "quiet") {
  Object.assign(element("status"), { textContent: text, className: kind });
}

async function start() {
  const deg = await load();
  const parse = (bytes) => JSON.parse(new TextDecoder().decode(bytes));
  const { name, dtype, config, aroundMessage, files } = parse(await download("model.json"));
  element("name").textContent = `${name} on deg`;

  const progress = element("progress");
  progress.max = files.reduce((total, file) => total + file.bytes, 0);
  const megabytes = (bytes) => (bytes / 1e6).toFixed(1);
  function arrived(bytes) {
    progress.value += bytes;
    say(`Downloading the model: ${megabytes(progress.value)} of ${megabytes(progress.max)} MB`);
  }
  const downloads = files.map((file) => download(file.name, file.bytes, arrived));
  await Promise.allSettled(downloads); // or one's progress would be written over another's error
  const [vocabulary, ...shards] = await Promise.all(downloads);
  const tokenizer = new Tokenizer(parse(vocabulary));
  const model = new Model(deg, config, new Map(shards.flatMap(readWeights)), dtype);
  await deg.synchronize();
  progress.hidden = true;
  say("Ready.");
  return { model, tokenizer, aroundMessage };
}

function newAnswer(fork) {
  const [section, title, text] = ["section", "h2", "p"].map((tag) => document.createElement(tag));
  title.textContent = `Fork ${fork + 1}`;
  section.append(title, text);
  element("answers").append(section);
  return { text, tokens: [], ended: false };
}

async function generate({ model, tokenizer, aroundMessage }) {
  const [forks, steps, temperature] = ["forks", "tokens", "temperature"].map((id) => element(id).valueAsNumber);
  const prompt = tokenizer.encode(aroundMessage.join(element("message").value));
  const firstSeed = Math.floor(Math.random() * 2 ** 30);
  element("answers").replaceChildren();
  const answers = Array.from({ length: forks }, (_, fork) => newAnswer(fork));
  const seeds = answers.map((_, fork) => firstSeed + fork);
  let stopped = false;
  element("stop").onclick = () => (stopped = true);

  say(`Reading ${prompt.length} tokens…`);
  let [count, began] = [0, 0];
  const onRead = () => (began = performance.now());
  for await (const tokens of model.generate(prompt, { seeds, temperature, steps, onRead })) {
    for (const [fork, answer] of answers.entries()) {
      if (answer.ended) continue;
      answer.tokens.push(tokens[fork]);
      answer.text.textContent = tokenizer.decode(answer.tokens);
      answer.ended = model.config.stop_tokens.includes(tokens[fork]);
      count++;
    }
    say(`${count} tokens, ${((1000 * count) / (performance.now() - began)).toFixed(1)} a second`);
    if (stopped || answers.every((answer) => answer.ended)) break;
  }
}

function setBusy(busy) {
  element("go").disabled = busy;
  element("stop").hidden = !busy;
}

function fail(error) {
  element("progress").hidden = true;
  say(error.message, "error");
}

start().then((loaded) => {
  element("form").onsubmit = (event) => {
    event.preventDefault();
    setBusy(true);
    generate(loaded)
      .catch(fail)
      .finally(() => setBusy(false));
  };
  setBusy(false);
}, fail);
