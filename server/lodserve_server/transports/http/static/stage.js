// The photo with its detections, and the gestures that bring a photo: dropping and pasting.
import { byId, say } from "./dom.js";
import { hasTextLines, overlay } from "./overlay.js";

const LONGEST_SIDE = 2048;
const picture = byId("picture");
const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
// The photo's own width and height, in which detections are given.
let size = [1, 1];

/**
 * @param {ImageBitmap | undefined} photo
 * @param {string} otherwise What to say if there is no photo.
 */
export function showPhoto(photo, otherwise) {
  picture.hidden = !photo;
  say(byId("invitation"), photo ? "" : otherwise);
  byId("overlay").replaceChildren();
  if (!photo) return;
  const scale = Math.min(LONGEST_SIDE / Math.max(photo.width, photo.height), 1);
  canvas.width = Math.ceil(photo.width * scale);
  canvas.height = Math.ceil(photo.height * scale);
  canvas.getContext("2d")?.drawImage(photo, 0, 0, canvas.width, canvas.height);
  picture.style.setProperty("--ratio", `${photo.width / photo.height}`);
  size = [photo.width, photo.height];
  photo.close();
}

/** @param {Reply | undefined} reply */
export function showDetections(reply) {
  const isText = Boolean(reply && hasTextLines(reply));
  byId("overlay").replaceChildren(
    ...overlay(reply?.detections?.[0] ?? [], size[0], size[1], isText),
  );
}

/** @param {(file: File) => void} take */
export function onPhoto(take) {
  const stage = byId("stage");
  /** @type {(event: Event, files: FileList | undefined) => void} */
  const receive = (event, files) => {
    stage.classList.remove("dropping");
    if (!files?.length) return;
    event.preventDefault();
    take(files[0]);
  };
  document.ondragover = (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    stage.classList.add("dropping");
  };
  document.ondragleave = () => stage.classList.remove("dropping");
  document.ondrop = (event) => receive(event, event.dataTransfer?.files);
  document.addEventListener("paste", (event) => receive(event, event.clipboardData?.files));
}
