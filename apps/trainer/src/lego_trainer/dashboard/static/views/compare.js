// Several runs on the same axes, and the settings in which they differ.
import { html } from "../vendor/htm-preact.js";
import { address } from "../api.js";
import { colour } from "../axes.js";
import { Chart } from "../chart.js";
import { AGREEMENT, REWARD, TRAINING, hasValues, toSeries } from "../curves.js";
import { duration } from "../format.js";
import { Empty, Heading, Load, Table } from "../parts.js";
import { relink } from "../route.js";
import { unique } from "../steps.js";

const AT_FIRST = 8;
const TICKS_PER_FETCH = 5;
const CURVES = [
  { ...REWARD, title: "Training solve rate", wide: true },
  { ...REWARD, title: "Held-out solve rate", lines: REWARD.lines.slice(1), wide: true },
  ...TRAINING,
  ...AGREEMENT.slice(0, 2),
  { title: "Time per step", format: duration, range: [0], lines: [{ split: "train", read: (m) => (m.step ? m.seconds : null) }] },
];

export function Compare({ run, runs, query }) {
  if (runs.length < 2) return html`<${Empty}>To compare runs, name several: <code>lego-rl dashboard DIR DIR…</code>, or the folder that holds them.<//>`;
  const names = query.runs?.split("|") ?? runs.slice(0, AT_FIRST).map(({ name }) => name);
  const chosen = runs.filter(({ name }) => names.includes(name));
  const toggled = (each) => runs.filter((other) => (other === each) !== chosen.includes(other)).map(({ name }) => name);
  return html`
    <${Heading} title="Compare runs">
      <nav class="choice">
        ${runs.map((each) => html`<a href=${relink({ runs: toggled(each).join("|") })} aria-current=${chosen.includes(each)}>${each.name}</a>`)}
      </nav>
    <//>
    <${Load} run=${run} urls=${chosen.map((each) => address(each, "run"))} version=${Math.floor(run.ticks / TICKS_PER_FETCH)}>
      ${(...data) => html`<${Curves} runs=${chosen} data=${data} /><${Differences} runs=${chosen} data=${data} />`}
    <//>`;
}

const Curves = ({ runs, data }) => html`<div class="charts">
  ${CURVES.map(({ lines: [line], ...options }) => {
    const series = runs.map((run, at) => ({ ...toSeries(run, data[at].metrics, line), name: run.name, colour: colour(run.number) }));
    return hasValues(series) && html`<${Chart} series=${series} legend=${Boolean(options.wide)} ...${options} />`;
  })}
</div>`;

function Differences({ runs, data }) {
  const values = (key) => data.map(({ config }) => config[key] ?? "–");
  const keys = unique(data.flatMap(({ config }) => Object.keys(config))).filter((key) => key !== "out" && unique(values(key)).length > 1);
  return html`<${Heading} title="Settings that differ" note=${!keys.length && "None."} />
    ${keys.length > 0 &&
    html`<${Table} head=${["Key", ...runs.map(({ name }) => name)]}>
      ${keys.map((key) => html`<tr><td>${key}</td>${values(key).map((value) => html`<td class="code">${value}</td>`)}</tr>`)}
    <//>`}`;
}
