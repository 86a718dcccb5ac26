// The camera, as a source of JPEG frames.
import { el } from "./dom.js";

/** @type {Record<string, string>} */
const REFUSALS = {
  NotAllowedError: "The browser was not allowed to use the camera.",
  NotFoundError: "This device has no camera.",
  NotReadableError: "The camera is in use by another program.",
};

export async function openCamera() {
  if (!isSecureContext) {
    throw new Error(
      "Browsers allow the camera only under TLS or on localhost. Serve with --tls-cert, or forward the port with ssh -L.",
    );
  }
  const stream = await navigator.mediaDevices
    .getUserMedia({ video: { facingMode: "environment", width: { ideal: 960 } } })
    .catch((error) => {
      throw new Error(REFUSALS[error.name] ?? `The camera did not start: ${error.message}`);
    });
  const video = el("video", { srcObject: stream, muted: true, playsInline: true });
  await video.play();
  const canvas = el("canvas");
  let lastTime = -1;
  return {
    // Each run of the camera is one video to a pipeline that tracks.
    session: `console-${crypto.randomUUID()}`,

    /** Waits for a new frame. A hidden tab gets none, and so sends none. */
    async frame() {
      do {
        await new Promise(requestAnimationFrame);
        if (!stream.active) throw new Error("The camera has stopped.");
      } while (video.currentTime === lastTime);
      lastTime = video.currentTime;
      canvas.width = video.videoWidth;
      canvas.height = video.videoHeight;
      canvas.getContext("2d")?.drawImage(video, 0, 0);
      /** @type {Blob | null} */
      const jpeg = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.85));
      return new File(jpeg ? [jpeg] : [], "frame.jpg", { type: "image/jpeg" });
    },

    close: () => stream.getTracks().forEach((track) => track.stop()),
  };
}
