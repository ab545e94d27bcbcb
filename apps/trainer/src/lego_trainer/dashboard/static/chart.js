// Lines or stacked bars over steps. Every point leads to its rollouts, by pointer or by the arrow keys and Enter.
// A series has a name, a colour, points as [x, y], and link(x).
import { html, useState } from "./vendor/htm-preact.js";
import { Axes, MARGIN, colour, extent, nearest, pointer, scale, ticks, useWidth } from "./axes.js";
import { number } from "./format.js";

const MOST_DOTS = 45;

export function Chart({ title, note, series, wide, ...options }) {
  const [element, width] = useWidth();
  const shown = series
    .map((each, index) => ({ colour: colour(index), ...each, points: each.points.filter(([, y]) => Number.isFinite(y)) }))
    .filter((each) => each.points.length);
  const latest = shown.length === 1 && !options.stacked && (options.format ?? number)(shown[0].points.at(-1)[1]);
  return html`
    <figure class="card chart ${wide ? "wide" : ""}" aria-label=${title}>
      <figcaption><h3>${title}</h3><b>${latest}</b></figcaption>
      ${note && html`<p class="note">${note}</p>`}
      <div class="plot" ref=${element}>
        ${!shown.length && html`<p class="empty">Nothing to show</p>`}
        ${width > 0 && shown.length > 0 && html`<${Plot} series=${shown} width=${width} height=${wide ? 230 : 160} ...${options} />`}
      </div>
      <div class="legend">
        ${(options.legend ?? series.length > 1) && shown.map((each) => html`<span><${Swatch} of=${each} />${each.name}</span>`)}
      </div>
    </figure>`;
}

const Swatch = ({ of }) => html`<i class="swatch" style=${{ background: of.colour }} />`;

/** Every point with the span that it covers: a stacked one begins where the one before it ends. */
function layOut(series, stacked) {
  const tops = new Map();
  return series.map((each) =>
    each.points.map(([x, value]) => {
      const low = stacked ? (tops.get(x) ?? 0) : value;
      tops.set(x, low + value);
      return { series: each, x, value, low, high: stacked ? low + value : value };
    }),
  );
}

function Plot({ series, width, height, stacked, range = [], format = number, axis = "Step" }) {
  const [active, setActive] = useState();
  const layers = layOut(series, stacked);
  const marks = layers.flat();
  const [first, last] = extent(marks.map((mark) => mark.x));
  const pad = stacked || first === last ? 0.6 : 0;
  const yTicks = ticks(extent([...range, ...marks.flatMap((mark) => [mark.low, mark.high])]), height / 40);
  const xTicks = ticks([first, last], Math.max(width / 70, 2), 1).filter((tick) => tick >= first && tick <= last);
  const x = scale([first - pad, last + pad], [MARGIN.left + 4, width - MARGIN.right]);
  const y = scale([yTicks[0], yTicks.at(-1)], [height - MARGIN.bottom, MARGIN.top]);
  const visible = marks.filter((mark) => !stacked || mark.value);
  const choices = visible.length ? visible : marks;

  function under(event) {
    const [left, top] = pointer(event);
    const column = nearest(choices, (mark) => Math.abs(x(mark.x) - left)).x;
    return nearest(choices.filter((mark) => mark.x === column), (mark) => Math.max(y(mark.high) - top, top - y(mark.low)));
  }
  const open = (mark) => (location.hash = mark.series.link(mark.x));
  function press({ key }) {
    const order = choices.toSorted((a, b) => a.x - b.x);
    const at = order.findIndex((mark) => mark.x === active?.x && mark.series.name === active.series.name);
    if (key === "Enter" && active) open(active);
    if (key === "ArrowLeft" || key === "ArrowRight") setActive(order.at((at + (key === "ArrowRight" ? 1 : at < 0 ? 0 : -1)) % order.length));
  }

  return html`
    <svg width=${width} height=${height} tabindex="0" onKeyDown=${press} onClick=${(event) => open(under(event))}
      onPointerMove=${(event) => setActive(under(event))} onPointerLeave=${() => setActive()} onBlur=${() => setActive()}>
      <${Axes} ...${{ x, y, xTicks, yTicks, format, width, height }} />
      ${active && html`<line class="cursor" x1=${x(active.x)} x2=${x(active.x)} y1=${MARGIN.top} y2=${height - MARGIN.bottom} />`}
      ${layers.map((layer) => html`<${stacked ? Bars : Line} layer=${layer} x=${x} y=${y} />`)}
      ${active && !stacked && html`<circle cx=${x(active.x)} cy=${y(active.high)} r="5" style=${{ fill: active.series.colour }} />`}
    </svg>
    ${active && html`<${Tip} ...${{ active, format, axis }} marks=${choices} left=${x(active.x)} width=${width} />`}`;
}

function Line({ layer, x, y }) {
  const { colour } = layer[0].series;
  const path = `M${layer.map((mark) => `${x(mark.x).toFixed(1)},${y(mark.high).toFixed(1)}`).join("L")}`;
  const dots = layer.length <= MOST_DOTS ? layer : [];
  return html`<path class="line" d=${path} style=${{ stroke: colour }} />
    ${dots.map((mark) => html`<circle cx=${x(mark.x)} cy=${y(mark.high)} r="2.4" style=${{ fill: colour }} />`)}`;
}

function Bars({ layer, x, y }) {
  const half = Math.min((x(1) - x(0)) * 0.41, 26);
  const bar = (mark) => `M${x(mark.x) - half},${y(mark.low)}V${y(mark.high)}h${2 * half}V${y(mark.low)}Z`;
  return html`<path d=${layer.map(bar).join("")} style=${{ fill: layer[0].series.colour }} />`;
}

const Tip = ({ active, marks, format, axis, left, width }) => html`
  <div class="tip" style=${left > width / 2 ? { right: width - left + 12 } : { left: left + 12 }}>
    <h4>${axis} ${active.x}</h4>
    ${marks.filter((mark) => mark.x === active.x).map(
      (mark) => html`<p aria-current=${mark.series.name === active.series.name}>
        <${Swatch} of=${mark.series} />${mark.series.name}<b>${format(mark.value)}</b>
      </p>`,
    )}
  </div>`;
