// The sampler's probabilities against the trainer's: over the run, and token by token in one step.
import { html, useState } from "../vendor/htm-preact.js";
import { address } from "../api.js";
import { Axes, MARGIN, nearest, pointer, scale, useWidth } from "../axes.js";
import { AGREEMENT, Curve } from "../curves.js";
import { count, number, plural, precise, signed } from "../format.js";
import { Empty, Heading, Load, Table } from "../parts.js";
import { link, relink, stepLink } from "../route.js";
import { spell } from "./tokens.js";

const TICKS = [0, 0.25, 0.5, 0.75, 1];
const LISTED = 12;

export function Agreement({ run, data: { metrics }, query }) {
  const last = metrics.findLast((each) => each.pearson != null);
  if (!last) return html`<${Empty}>No step has been trained.<//>`;
  const step = query.step ?? last.step;
  return html`
    <${Heading} title="Sampler and trainer" note="Both should give a token the same probability. Pick a step on a curve to see its tokens." />
    <div class="charts">
      ${AGREEMENT.map((curve) => html`<${Curve} ...${{ run, metrics, curve }} link=${(at) => relink({ step: at })} />`)}
    </div>
    <${Load} run=${run} urls=${[address(run, "agreement", step)]}>${(sample) => html`<${Step} run=${run} step=${step} sample=${sample} />`}<//>`;
}

const tokenLink = (run, [rollout, turn, token]) => link(run, ["rollout", rollout, "tokens"], { turn, token });

function Step({ run, step, sample: { points, widest, pieces, tokens, read, of } }) {
  const note = `${count(points.length)} of the ${plural(tokens, "token")} in ${read} of the ${plural(of, "rollout")} that the trainer scored, and the widest gaps among them all.`;
  return html`
    <${Heading} title="Step ${step}" note=${note}><a class="button" href=${stepLink(run, step, { split: "train" })}>Its rollouts</a><//>
    ${points.length > 0 &&
    html`<div class="halves">
      <${Scatter} run=${run} points=${[...points, ...widest]} pieces=${pieces} />
      <${Table} head=${["Token", "Sampler", "Trainer", "Gap", "Rollout"]}>
        ${widest.slice(0, LISTED).map(
          (point) => html`<tr>
            <td><a class="piece" href=${tokenLink(run, point)}>${spell(pieces, point[3])}</a></td>
            <td>${precise(point[4])}</td><td>${precise(point[5])}</td><td>${signed(point[5] - point[4])}</td>
            <td><a href=${link(run, ["rollout", point[0]])}>${point[0]}</a></td>
          </tr>`,
        )}
      <//>
    </div>`}`;
}

function Scatter({ run, points, pieces }) {
  const [element, width] = useWidth();
  const [active, setActive] = useState();
  const height = Math.min(width, 430);
  const x = scale([0, 1], [MARGIN.left, width - MARGIN.right]);
  const y = scale([0, 1], [height - MARGIN.bottom, MARGIN.top]);
  function under(event) {
    const [left, top] = pointer(event);
    return nearest(points, (point) => Math.hypot(x(point[4]) - left, y(point[5]) - top));
  }
  const dots = points.map((point) => `M${x(point[4]).toFixed(1)},${y(point[5]).toFixed(1)}h0`).join("");
  return html`<figure class="card chart" aria-label="Probabilities">
    <figcaption><h3>Trainer's probability (up) against the sampler's</h3></figcaption>
    <div class="plot" ref=${element}>
      ${width > 0 &&
      html`<svg width=${width} height=${height} onPointerMove=${(event) => setActive(under(event))} onPointerLeave=${() => setActive()}
        onClick=${(event) => (location.hash = tokenLink(run, under(event)))}>
        <${Axes} ...${{ x, y, width, height }} xTicks=${TICKS} yTicks=${TICKS} format=${number} />
        <line class="cursor" x1=${x(0)} y1=${y(0)} x2=${x(1)} y2=${y(1)} />
        <path class="dots" d=${dots} />
        ${active && html`<circle class="picked" cx=${x(active[4])} cy=${y(active[5])} r="5" />`}
      </svg>`}
      ${active &&
      html`<div class="tip" style=${{ left: MARGIN.left + 12 }}>
        <h4 class="piece">${spell(pieces, active[3])}</h4>
        <p>Sampler<b>${precise(active[4])}</b></p><p>Trainer<b>${precise(active[5])}</b></p>
      </div>`}
    </div>
  </figure>`;
}
