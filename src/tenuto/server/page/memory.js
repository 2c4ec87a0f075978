// The loaded models, against the server's memory budget.

import { $, element } from "./dom.js";
import { bytes, shortName } from "./format.js";
import { painted } from "./writers.js";

/** Takes the reply of /api/ps. */
export function showMemory({ models, memory_budget: budget = 0 }) {
  const parts = models.flatMap(withPartners);
  const used = parts.reduce((sum, part) => sum + part.size, 0);
  $("#memory-used").textContent = `${bytes(used)} of ${bytes(budget)}`;
  $("#memory-bar").replaceChildren(...parts.map((part) => slice(part, Math.max(budget, used))));
  const rows = parts.length ? parts.map(row) : [element("li", "hint", "No model is loaded.")];
  $("#loaded").replaceChildren(...rows);
}

/** A model's size includes those of its partners. */
function withPartners({ name, size, partners = [] }) {
  const own = partners.reduce((rest, partner) => rest - partner.size, size);
  return [{ name, size: own }, ...partners.map((partner) => ({ ...partner, isPartner: true }))];
}

function slice({ name, size }, whole) {
  const part = painted(element("span", ""), name);
  part.style.width = `${(100 * size) / whole}%`;
  return part;
}

function row({ name, size, isPartner }) {
  const cells = [element("span", "name", shortName(name)), " ", element("span", "", bytes(size))];
  return painted(element("li", isPartner ? "model partner" : "model", ...cells), name);
}
