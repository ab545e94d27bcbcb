// Scales, ticks and the frame that every chart is drawn in.
import { html, useLayoutEffect, useRef, useState } from "./vendor/htm-preact.js";

export const MARGIN = { left: 54, right: 14, top: 10, bottom: 24 };

export const colour = (index) => `var(--series-${index % 8})`;

export function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

/** Round values that cover the range. */
export function ticks([low, high], most, least = 0) {
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [Math.min(low, 0), high > 0 ? high : 1];
  const rough = Math.max((high - low) / most, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, ...(least ? [] : [2.5]), 5, 10].find((factor) => factor * power >= rough * 0.999);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => +((first + index) * step).toPrecision(12));
}

export const scale = ([low, high], [from, to]) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);

export const nearest = (items, distance) => items.reduce((best, item) => (distance(item) < distance(best) ? item : best));

export function useWidth() {
  const element = useRef();
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => setWidth(element.current?.clientWidth ?? 0));
    observer.observe(element.current);
    setWidth(element.current.clientWidth);
    return () => observer.disconnect();
  }, []);
  return [element, width];
}

export function pointer(event) {
  const box = event.currentTarget.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

export const Axes = ({ x, y, xTicks, yTicks, format, width, height }) => html`
  <g class="axes">
    ${yTicks.map(
      (tick) => html`
        <line x1=${MARGIN.left} x2=${width - MARGIN.right} y1=${y(tick)} y2=${y(tick)} />
        <text x=${MARGIN.left - 8} y=${y(tick) + 4} text-anchor="end">${format(tick)}</text>`,
    )}
    ${xTicks.map((tick) => html`<text x=${x(tick)} y=${height - 6} text-anchor="middle">${tick}</text>`)}
  </g>`;
