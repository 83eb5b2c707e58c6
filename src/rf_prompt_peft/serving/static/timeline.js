// The waveform, its suspect segments, and playback from the local file.
import { createElement, getElement } from "./dom.js";
import { formatTime } from "./format.js";

// Wideband quality at a third of the memory of 48 kHz.
const SAMPLE_RATE = 16_000;
const PIXELS_PER_BAR = 4;
const TICK_COUNT = 5;

const timeline = getElement("timeline");
const playButton = getElement("play");
const playhead = getElement("playhead");
let audioContext, buffer, source, duration;

/** Return the file's samples, or null if this browser lacks its codec. */
export async function decodeAudio(file) {
  try {
    return await new OfflineAudioContext(1, 1, SAMPLE_RATE).decodeAudioData(await file.arrayBuffer());
  } catch {
    return null;
  }
}

export function showTimeline({ seconds, suspect }, audioBuffer) {
  buffer = audioBuffer;
  duration = seconds;
  timeline.classList.toggle("playable", Boolean(buffer));
  playButton.disabled = !buffer;
  drawWaveform();
  getElement("regions").replaceChildren(...suspect.map(createRegion));
  getElement("segments").replaceChildren(...suspect.map(createSegmentItem));
  const ticks = Array.from({ length: TICK_COUNT }, (_, index) => (index * duration) / (TICK_COUNT - 1));
  getElement("time-axis").replaceChildren(...ticks.map((time) => createElement("span", {}, formatTime(time, duration))));
  const count = `${suspect.length || "No"} suspect segment${suspect.length === 1 ? "" : "s"}.`;
  const hint = buffer ? "Click to listen." : "This browser cannot play the file's format.";
  getElement("timeline-note").textContent = `${count} ${hint}`;
}

export function stopPlayback() {
  source?.stop();
  source = null;
  playhead.hidden = true;
  playButton.textContent = "Play all";
}

function startPlayback(start, end) {
  stopPlayback();
  if (!buffer) return;
  audioContext ??= new AudioContext();
  const node = (source = new AudioBufferSourceNode(audioContext, { buffer }));
  const startTime = audioContext.currentTime;
  node.connect(audioContext.destination);
  node.onended = () => source === node && stopPlayback();
  node.start(0, start, end - start);
  playhead.hidden = false;
  playButton.textContent = "Stop";
  (function movePlayhead() {
    if (source !== node) return;
    playhead.style.left = toPercentage(start + audioContext.currentTime - startTime);
    requestAnimationFrame(movePlayhead);
  })();
}

const toPercentage = (seconds) => `${(100 * seconds) / duration}%`;

function createRegion({ start, end }) {
  const region = createElement("div", { className: "region" });
  Object.assign(region.style, { left: toPercentage(start), width: toPercentage(end - start) });
  region.onclick = (event) => {
    event.stopPropagation();
    startPlayback(start, end);
  };
  return region;
}

/** The keyboard's and the screen reader's equivalent of a region. */
function createSegmentItem({ start, end }) {
  const [from, to] = [start, end].map((time) => formatTime(time, duration));
  const properties = { type: "button", disabled: !buffer, ariaLabel: `Play ${from} – ${to}`, onclick: () => startPlayback(start, end) };
  return createElement("li", {}, createElement("button", properties, `${from} – ${to}`));
}

function drawWaveform() {
  const barCount = Math.floor(timeline.clientWidth / PIXELS_PER_BAR);
  const peaks = new Float32Array(barCount);
  for (let channel = 0; channel < (buffer?.numberOfChannels ?? 0); channel++) {
    const samples = buffer.getChannelData(channel);
    const barsPerSample = barCount / (duration * SAMPLE_RATE);
    for (let index = 0; index < samples.length; index++) {
      const bar = Math.floor(index * barsPerSample);
      if (Math.abs(samples[index]) > peaks[bar]) peaks[bar] = Math.abs(samples[index]);
    }
  }
  const maxPeak = Math.max(...peaks, 1e-6);
  const bars = Array.from(peaks, (peak, bar) => `M${(bar + 0.5) / barCount} ${-peak / maxPeak}V${peak / maxPeak}`);
  getElement("waveform").setAttribute("d", bars.join(""));
}

playButton.onclick = () => (source ? stopPlayback() : startPlayback(0, duration));
timeline.onclick = ({ clientX }) => {
  const { left, width } = timeline.getBoundingClientRect();
  startPlayback(Math.max((duration * (clientX - left)) / width, 0), duration);
};
new ResizeObserver(drawWaveform).observe(timeline);
