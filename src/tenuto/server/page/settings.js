// The model chooser and the settings: what they offer, remember, and add to a request.

import { post } from "./api.js";
import { $, kept } from "./dom.js";
import { bytes, shortName } from "./format.js";

const ALTERNATIVES = 5;

const form = $("#settings");
const fields = form.elements;
const store = kept("localStorage", "tenuto.settings.1");
const chosen = { ...store.read() }; // only what was changed, so that defaults stay the server's
let sizes = new Map(); // of the chat models, the smallest first

const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export function watchSettings() {
  for (const field of fields) {
    if (field.name in chosen && field.type !== "select-one") {
      field[property(field)] = chosen[field.name];
    }
    field.addEventListener("input", () => {
      chosen[field.name] = field[property(field)];
      store.write({ ...store.read(), [field.name]: chosen[field.name] }); // other tabs write too
      if (field === fields.model) offerPartners();
      reflect();
    });
  }
  form.addEventListener("submit", (event) => event.preventDefault());
  reflect();
}

/** `listed` is from /api/tags, and `loaded` from /api/ps. */
export function offerModels(listed, loaded) {
  const able = listed.filter((model) => model.capabilities.includes("completion"));
  const now = new Map(able.sort((a, b) => a.size - b.size).map(({ name, size }) => [name, size]));
  if (String([...now]) === String([...sizes])) return;
  sizes = now;
  const wishes = [fields.model.value, chosen.model, ...loaded.map((model) => model.name)];
  offer(fields.model, [...sizes.keys()], wishes);
  offerPartners();
  reflect();
}

export const hasModel = () => sizes.size > 0;

export function choose(name) {
  const same = (other) => shortName(other).toLowerCase() === shortName(name).toLowerCase();
  fields.model.value = [...sizes.keys()].find(same) ?? fields.model.value;
  fields.model.dispatchEvent(new Event("input"));
}

/** If a setting is not valid, the browser points it out. */
export function checkSettings() {
  if (form.checkValidity()) return true;
  if (!form.checkVisibility()) $("#panel").showPopover();
  return form.reportValidity();
}

/** What is left undefined is not sent, and so stays the model's or the team's own. There is always
 * a seed, so that an answer that was cut off can be had again. */
export function chosenSettings() {
  const { model, small, threshold, draft, preview, temperature, seed, system } = fields;
  const number = (field) => (field.value === "" ? undefined : field.valueAsNumber);
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return {
    model: model.value,
    system: system.value.trim() ? system.value : undefined,
    cascade: small.value ? { small: small.value, threshold: number(threshold) } : undefined,
    draft: draft.value || undefined,
    preview: preview.checked,
    options: { temperature: number(temperature), seed: number(seed) ?? random },
  };
}

export function chatRequest({ system, ...settings }, messages) {
  const opening = system ? [{ role: "system", content: system }] : [];
  const shown = { logprobs: true, top_logprobs: ALTERNATIVES, return_progress: true };
  return { ...settings, messages: [...opening, ...messages], ...shown };
}

async function offerPartners() {
  const model = fields.model.value;
  const show = (able) => {
    for (const role of ["small", "draft"]) {
      offer(fields[role], [...sizes.keys()].filter((name) => able[role]?.includes(name)), [chosen[role]]);
    }
    reflect();
  };
  show({});
  const able = sizes.size > 1 && (await post("page/partners", { model }).catch(() => null));
  if (able && model === fields.model.value) show(able);
}

/** Replaces the models in `select`, and picks the first of `wishes` that it has. */
function offer(select, names, wishes) {
  select.querySelectorAll(".model").forEach((option) => option.remove());
  for (const name of names) {
    const label = `${shortName(name)} (${bytes(sizes.get(name))})`;
    select.add(Object.assign(new Option(label, name), { className: "model" }));
  }
  const values = [...select.options].map((option) => option.value);
  select.value = wishes.find((wish) => values.includes(wish)) ?? values[0];
}

function reflect() {
  fields.model.hidden = !hasModel();
  $("#cascade").hidden = !fields.small.value;
  $("#threshold-value").textContent = fields.threshold.valueAsNumber.toFixed(2);
  document.body.classList.toggle("plain", !fields.colours.checked);
}
