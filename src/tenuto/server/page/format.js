// Numbers and names as people read them.

export const shortName = (model) => model.replace(/:latest$/, "");

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export const speed = (rate) => `${rate.toFixed(rate < 100 ? 1 : 0)} tokens a second`;

export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(100 * share).toFixed(share && share < 0.0995 ? 1 : 0)}%`;
}

/** In powers of 1,000, as the command line has it. */
export function bytes(size) {
  const units = ["B", "KB", "MB", "GB", "TB"];
  for (; size >= 999.5 && units.length > 1; units.shift()) size /= 1000;
  return `${size.toFixed(units[0] !== "B" && size < 9.95 ? 1 : 0)} ${units[0]}`;
}
