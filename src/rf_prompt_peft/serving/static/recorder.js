// Speech enhancement and low bit rates leave artifacts that can be mistaken for synthesis.
const CONSTRAINTS = { channelCount: 1, echoCancellation: false, noiseSuppression: false, autoGainControl: false };
const BITS_PER_SECOND = 256_000;

/** Start the microphone. Return `stop`, and a promise of the file, which also resolves after `maxSeconds`. */
export async function startRecording(maxSeconds) {
  if (!navigator.mediaDevices) throw new Error("browsers allow it only on localhost or over HTTPS");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: CONSTRAINTS });
  const recorder = new MediaRecorder(stream, { audioBitsPerSecond: BITS_PER_SECOND });
  const stop = () => recorder.stop();
  const timer = setTimeout(stop, 1000 * maxSeconds);
  const file = new Promise((resolve) => {
    recorder.ondataavailable = ({ data }) => {
      clearTimeout(timer);
      stream.getTracks().forEach((track) => track.stop());
      resolve(new File([data], "Microphone recording", { type: data.type }));
    };
  });
  recorder.start();
  return { stop, file };
}
