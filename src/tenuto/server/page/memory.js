// The loaded models, against the server's memory budget. A model's size includes its partners'.

import { $, element } from "./dom.js";
import { bytes, shortName } from "./format.js";
import { painted } from "./writers.js";

/** Takes the reply of /api/ps. */
export function showMemory({ models, memory_budget: budget }) {
  const used = models.reduce((sum, model) => sum + model.size, 0);
  $("#memory-used").textContent = `${bytes(used)} of ${bytes(budget)}`;
  $("#memory-bar").replaceChildren(...models.map((model) => slice(model, budget)));
  const rows = models.flatMap((model) => [
    row(model, "model", ""),
    ...model.partners.map((partner) => row(partner, "partner", "including ")),
  ]);
  if (!rows.length) rows.push(element("li", "hint", "No model is loaded."));
  $("#loaded").replaceChildren(...rows);
}

function slice({ name, size }, budget) {
  const part = painted(element("span", ""), name);
  part.style.width = `${(100 * size) / budget}%`;
  return part;
}

function row({ name, size }, kind, opening) {
  const label = element("span", "name", opening, shortName(name));
  return painted(element("li", kind, label, " ", element("span", "", bytes(size))), name);
}
