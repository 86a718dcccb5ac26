// Decodes a photo upright, as the server does.

const ORIENTATION_TAG = 0x0112;
// For each EXIF orientation from 2 on, the matrix that turns the stored pixels upright.
const TURNS = [
  [-1, 0, 0, 1],
  [-1, 0, 0, -1],
  [1, 0, 0, -1],
  [0, 1, 1, 0],
  [0, 1, -1, 0],
  [0, -1, -1, 0],
  [0, -1, 1, 0],
];

/**
 * Resolves to nothing if the browser cannot read the format.
 * @param {File} file
 */
export async function decodePhoto(file) {
  try {
    // Browsers apply the orientation of other formats, but not all of them that of a WebP.
    if ((await file.slice(8, 12).text()) !== "WEBP") return await createImageBitmap(file);
    const bytes = new DataView(await file.arrayBuffer());
    const turn = TURNS[takeOrientation(bytes) - 2];
    const stored = await createImageBitmap(new Blob([bytes]));
    return turn ? turned(stored, turn) : stored;
  } catch {
    return undefined;
  }
}

/**
 * Returns a WebP's orientation, and sets it to 1 in `bytes` so that no browser applies it too.
 * @param {DataView} bytes
 */
function takeOrientation(bytes) {
  const word = (/** @type {number} */ at) =>
    new TextDecoder().decode(bytes.buffer.slice(at, at + 4));
  let chunk = 12;
  while (chunk + 8 < bytes.byteLength && word(chunk) !== "EXIF") {
    chunk += 8 + 2 * Math.ceil(bytes.getUint32(chunk + 4, true) / 2);
  }
  const tiff = chunk + (word(chunk + 8) === "Exif" ? 14 : 8);
  if (tiff + 8 > bytes.byteLength) return 1;
  const isLittle = word(tiff).startsWith("II");
  const table = tiff + bytes.getUint32(tiff + 4, isLittle);
  for (let entry = table + 2; entry + 12 <= bytes.byteLength; entry += 12) {
    if (entry >= table + 12 * bytes.getUint16(table, isLittle)) break;
    if (bytes.getUint16(entry, isLittle) !== ORIENTATION_TAG) continue;
    const orientation = bytes.getUint16(entry + 8, isLittle);
    bytes.setUint16(entry + 8, 1, isLittle);
    return orientation;
  }
  return 1;
}

/**
 * @param {ImageBitmap} stored
 * @param {number[]} matrix
 */
function turned(stored, [a, b, c, d]) {
  const [width, height] = a ? [stored.width, stored.height] : [stored.height, stored.width];
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  context?.setTransform(a, b, c, d, width / 2, height / 2);
  context?.drawImage(stored, -stored.width / 2, -stored.height / 2);
  stored.close();
  return canvas.transferToImageBitmap();
}
