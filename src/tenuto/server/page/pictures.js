// A picture that the user attaches, as a data: URL of a size and a format that a model can take.

import { element } from "./dom.js";

const LONGEST_SIDE = 2048;
const SMALL_BYTES = 2 ** 20;
const TAKEN = ["image/jpeg", "image/png", "image/webp", "image/gif"];

export const thumbnail = (src) => Object.assign(element("img", ""), { src, alt: "Attached picture" });

export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read. Use a JPEG or a PNG.`);
  });
  if (TAKEN.includes(file.type) && file.size <= SMALL_BYTES) return asUrl(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const sides = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const pen = new OffscreenCanvas(...sides).getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, ...sides);
  pen.drawImage(bitmap, 0, 0, ...sides);
  return asUrl(await pen.canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 }));
}

const asUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
