// The model chooser and the settings: what they offer, remember, and add to a request.

import { $, kept } from "./dom.js";
import { shortName } from "./format.js";

const ALTERNATIVES = 5;

const form = $("#settings");
const fields = form.elements;
const store = kept("localStorage", "tenuto.settings.1");
const chosen = { ...store.read() }; // only what was changed, so that defaults stay the server's
let models = [];

const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export function watchSettings() {
  for (const field of fields) {
    if (field.name in chosen && field.type !== "select-one") {
      field[property(field)] = chosen[field.name];
    }
    field.addEventListener("input", () => {
      chosen[field.name] = field[property(field)];
      store.write(chosen);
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
  const names = able.map((model) => model.name).sort();
  if (String(names) === String(models)) return;
  models = names;
  offer(fields.model, models, [fields.model.value, chosen.model, ...loaded.map((m) => m.name)]);
  offerPartners();
  reflect();
}

export const hasModel = () => models.length > 0;

/** If a setting is not valid, the browser points it out. */
export function checkSettings() {
  if (form.checkValidity()) return true;
  if (!form.checkVisibility()) $("#panel").showPopover();
  return form.reportValidity();
}

/** What is left undefined is not sent, and so stays the model's or the team's own. */
export function chatRequest(messages) {
  const { model, small, threshold, draft, preview, temperature, seed, system } = fields;
  const number = (field) => (field.value === "" ? undefined : field.valueAsNumber);
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  return {
    model: model.value,
    messages: [...opening, ...messages],
    cascade: small.value ? { small: small.value, threshold: number(threshold) } : undefined,
    draft: draft.value || undefined,
    preview: preview.checked,
    options: { temperature: number(temperature), seed: number(seed) },
    logprobs: true,
    top_logprobs: ALTERNATIVES,
    return_progress: true,
  };
}

function offerPartners() {
  const others = models.filter((name) => name !== fields.model.value);
  offer(fields.small, others, [chosen.small]);
  offer(fields.draft, others, [chosen.draft]);
}

/** Replaces the models in `select`, and picks the first of `wishes` that it has. */
function offer(select, names, wishes) {
  select.querySelectorAll(".model").forEach((option) => option.remove());
  for (const name of names) {
    select.add(Object.assign(new Option(shortName(name), name), { className: "model" }));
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
