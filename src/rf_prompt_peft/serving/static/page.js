// Uploads a dropped, chosen or recorded file, and shows its result.
import { createElement, getElement } from "./dom.js";
import { formatProbability, formatTime } from "./format.js";
import { startRecording } from "./recorder.js";
import { decodeAudio, showTimeline, stopPlayback } from "./timeline.js";

const UNREACHABLE_MESSAGE = "The service cannot be reached. Check that it is running, and try again.";

let limits = { max_megabytes: Infinity, max_seconds: 600 };
let abortController, recording;

async function loadLimits() {
  limits = await (await fetch("health")).json();
  getElement("token-field").hidden = !limits.requires_token;
  const duration = limits.max_seconds % 60 ? `${limits.max_seconds} s` : `${limits.max_seconds / 60} min`;
  getElement("limits").append(`, up to ${limits.max_megabytes} MB and ${duration}`);
}

/** Abort the request in progress, hide the previous result, and show a status or an error. */
function resetView({ status = "", error = "" }) {
  abortController?.abort();
  stopPlayback();
  getElement("result").hidden = true;
  getElement("status").textContent = status;
  getElement("error").textContent = error;
}

async function requestScore(file, signal) {
  if (file.size > limits.max_megabytes * 1e6) {
    throw new Error(`${file.name} is larger than the limit of ${limits.max_megabytes} MB. Split it.`);
  }
  const body = new FormData();
  body.append("file", file);
  const token = getElement("token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token.replace(/[^!-~]/g, "?")}` } : {};
  const response = await fetch("v1/score", { method: "POST", body, headers, signal }).catch(() => {
    throw new Error(UNREACHABLE_MESSAGE);
  });
  if (response.ok) return response.json();
  if (response.status === 401) {
    getElement("token").focus();
    throw new Error("The access token is missing or wrong. Enter it, and choose the file again.");
  }
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(detail ?? `The service failed with status ${response.status}. Try again.`);
}

async function analyzeFile(file) {
  resetView({ status: `Analyzing ${file.name}…` });
  const { signal } = (abortController = new AbortController());
  try {
    const result = await requestScore(file, signal);
    const buffer = await decodeAudio(file);
    if (!signal.aborted) showResult(file.name, result, buffer);
  } catch (error) {
    if (!signal.aborted) resetView({ error: error.message });
  }
}

function showResult(name, result, buffer) {
  resetView({});
  getElement("result").hidden = false;
  getElement("result").dataset.verdict = result.verdict;
  getElement("file-name").textContent = name;
  getElement("verdict").textContent = `Likely ${result.verdict}`;
  getElement("probability").textContent = formatProbability(result.fake_probability);
  getElement("scale-marker").style.left = `${100 * result.fake_probability}%`;
  const details = Object.entries({
    Duration: formatTime(result.seconds, result.seconds),
    "Score (higher is real)": result.score.toFixed(2),
    "Closest known generator": result.closest_generator,
    "Deciding channel": result.channel,
    "Corrupt audio skipped": result.lost_seconds && `${result.lost_seconds.toFixed(2)} s`,
  }).filter(([, value]) => value);
  getElement("details").replaceChildren(
    ...details.map(([term, value]) => createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value))),
  );
  showTimeline(result, buffer);
  getElement("verdict").focus();
  getElement("result").scrollIntoView({ block: "nearest" });
}

function showRecordingState(isRecording) {
  getElement("record").classList.toggle("recording", isRecording);
  getElement("record-label").textContent = isRecording ? "Stop and analyze" : "Record";
  getElement("choose").disabled = isRecording;
}

async function toggleRecording() {
  if (recording) return (await recording).stop();
  resetView({ status: "Waiting for permission to use the microphone…" });
  try {
    // The margin keeps the encoder's padding within the limit.
    recording = startRecording(0.95 * limits.max_seconds);
    const { file } = await recording;
    showRecordingState(true);
    resetView({ status: "Recording. A few seconds of speech are enough." });
    analyzeFile(await file);
  } catch (error) {
    resetView({ error: `The microphone cannot be used (${error.message}). Choose a file instead.` });
  } finally {
    recording = null;
    showRecordingState(false);
  }
}

getElement("record").onclick = toggleRecording;
getElement("choose").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  if (target.files.length) analyzeFile(target.files[0]);
  // Otherwise, choosing the same file again would fire no event.
  target.value = "";
};
// The entire window accepts a drop, because the browser would otherwise navigate to the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    getElement("drop-zone").classList.toggle("dragging", type === "dragover");
  });
}
addEventListener("drop", ({ dataTransfer: { files } }) => {
  if (recording || !files.length) return;
  if (files.length === 1) analyzeFile(files[0]);
  else resetView({ error: `${files.length} files were dropped. Drop one at a time.` });
});
loadLimits().catch(() => resetView({ error: UNREACHABLE_MESSAGE }));
