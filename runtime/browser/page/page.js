// The page that comes with a build. Text from specs is only ever set as text.

import { load } from "../deg.js";
import { messageOf } from "../module/errors.js";
import { fetchFile } from "../module/pipelines.js";
import { runCase } from "./trial.js";

/** @import { Manifest, Step } from "../module/manifest.js" */
/** @import { Case, Deg, Verdict } from "./trial.js" */

/** @typedef {{ name: string, spec: string, cases: Case[] }} Kernel */

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const shaders = /** @type {HTMLSelectElement} */ (byId("shaders"));
const progress = /** @type {HTMLProgressElement} */ (byId("progress"));

/** @type {Map<Case, Verdict>} */
const verdicts = new Map();

/** @param {string} tag @param {string} text */
function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** @param {string} text */
function summarise(text, className = "") {
  Object.assign(byId("summary"), { textContent: text, className });
}

/** @param {Case[]} cases @param {Verdict["status"]} status */
const count = (cases, status) => cases.filter((one) => verdicts.get(one)?.status === status).length;

/** @param {Kernel[]} kernels */
function selected(kernels) {
  return kernels.find(({ name }) => `#${encodeURIComponent(name)}` === location.hash) ?? kernels[0];
}

/** @param {Kernel[]} kernels */
function showResults(kernels) {
  const current = selected(kernels);
  for (const [place, kernel] of kernels.entries()) {
    const { cases } = kernel;
    const [passed, failed] = [count(cases, "pass"), count(cases, "fail")];
    const status = failed ? "fail" : passed && cases.every((one) => verdicts.has(one)) ? "pass" : "waiting";
    const link = byId("kernels").children[place];
    link.ariaCurrent = String(kernel === current);
    const text = failed ? `${failed} failed` : `${passed}/${cases.length}`;
    Object.assign(/** @type {Element} */ (link.lastElementChild), { textContent: text, className: status });
  }
  const rows = current.cases.map((one) => {
    const { status = "waiting", detail, error, seconds } = verdicts.get(one) ?? {};
    const time =
      seconds === undefined
        ? ""
        : seconds < 1e-3
          ? `${(seconds * 1e6).toFixed(1)} µs`
          : `${(seconds * 1e3).toFixed(1)} ms`;
    return [
      element("td", one.label),
      element("td", detail ? `${status}: ${detail}` : status, status),
      element("td", error === 0 ? "exact" : (error?.toExponential(1) ?? ""), "number"),
      element("td", time, "number"),
    ];
  });
  if (!rows.length) rows.push([element("td", "No @case fits the variants that were built.", "skipped")]);
  byId("cases").replaceChildren();
  for (const cells of rows)
    byId("cases")
      .appendChild(element("tr", ""))
      .append(...cells);
}

/** @param {Step[]} steps @returns {HTMLOptionElement[]} */
function optionsFor(steps) {
  return steps.flatMap((step) => {
    if ("branch" in step) return step.branch.flatMap((choice) => optionsFor(choice.steps));
    if ("repeat" in step) return optionsFor(step.steps);
    return step.forms.map(
      ({ subgroup, file }) => new Option(step.kernel + (subgroup ? `, subgroups of ${subgroup}+` : ""), file),
    );
  });
}

/** @param {Kernel[]} kernels @param {Manifest} manifest */
function showKernel(kernels, manifest) {
  const { name, spec } = selected(kernels);
  const { doc, variants } = manifest.kernels[name];
  byId("name").textContent = name;
  const parts = doc.replace(/(?<!\n)\n(?!\n)/g, " ").split("`");
  byId("doc").replaceChildren(...parts.map((text, place) => (place % 2 ? element("code", text) : text)));
  byId("spec").textContent = spec;
  const options = variants.flatMap(({ label, steps }) => {
    return optionsFor(steps).map((option) => Object.assign(option, { text: `${label} · ${option.text}` }));
  });
  shaders.replaceChildren(...options);
  showResults(kernels);
  showShader();
}

async function showShader() {
  const file = shaders.value;
  const text = file && (await fetchFile(file, "the shader").then((response) => response.text(), messageOf));
  if (file === shaders.value) byId("wgsl").textContent = text || "This kernel needs no shader.";
}

/** @param {GPUDevice} device */
function nameOf({ adapterInfo: info, features }) {
  const name = info.description || [info.vendor, info.architecture, info.device].filter(Boolean).join(" ");
  const subgroups = features.has("subgroups") ? `subgroups of ${info.subgroupMinSize} or more` : "no subgroups";
  return [
    `GPU: ${name || "not named by this browser"}`,
    subgroups,
    info.isFallbackAdapter && "software, so the times are slow",
  ];
}

const open = async () => /** @type {Deg} */ (/** @type {unknown} */ (await load()));

/** A case may have cost the device, which is no fault of the next. @param {Deg} deg */
const afterFailure = (deg) => deg.synchronize().then(() => deg, open);

/** @param {Deg} deg @param {Kernel[]} kernels */
async function runAll(deg, kernels) {
  const cases = kernels.flatMap((kernel) => kernel.cases);
  Object.assign(progress, { hidden: false, max: cases.length, value: 0 });
  while (verdicts.size < cases.length) {
    // The kernel that the visitor is looking at goes first.
    for (const kernel of [selected(kernels), ...kernels]) {
      const next = kernel.cases.find((one) => !verdicts.has(one));
      if (!next) continue;
      summarise(`Running ${kernel.name}: case ${verdicts.size + 1} of ${cases.length}`);
      verdicts.set(next, await runCase(deg, kernel.name, next));
      if (verdicts.get(next)?.status === "fail") deg = await afterFailure(deg);
      break;
    }
    progress.value = verdicts.size;
    showResults(kernels);
  }
  progress.hidden = true;
  const [passed, failed, skipped] = [count(cases, "pass"), count(cases, "fail"), count(cases, "skipped")];
  const rest = `${failed ? `, ${failed} failed` : ""}${skipped ? `, ${skipped} skipped` : ""}`;
  summarise(`${passed} of ${cases.length} cases passed${rest}`, failed ? "fail" : passed ? "pass" : "");
}

/** @param {string} path */
const fetchJson = async (path) => (await fetchFile(path, "the page's data")).json();

try {
  summarise("Loading…");
  /** @type {Manifest} */
  const manifest = await fetchJson("manifest.json");
  /** @type {Kernel[]} */
  const kernels = await Promise.all(
    Object.keys(manifest.kernels).map((_, place) => fetchJson(`page/kernel${place}.json`)),
  );
  for (const { name } of kernels) {
    const link = Object.assign(element("a", name), { href: `#${encodeURIComponent(name)}` });
    byId("kernels").appendChild(link).append(element("span", ""));
  }
  addEventListener("hashchange", () => showKernel(kernels, manifest));
  shaders.addEventListener("change", showShader);
  showKernel(kernels, manifest);
  byId("panes").hidden = false;

  const deg = await open();
  byId("gpu").textContent = nameOf(deg.device).filter(Boolean).join(" · ");
  await runAll(deg, kernels);
} catch (error) {
  summarise(messageOf(error), "fail");
}
document.body.dataset.done = "true";
