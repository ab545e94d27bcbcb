// The run at a glance: its latest figures, and its curves.
import { html } from "../vendor/htm-preact.js";
import { Chart } from "../chart.js";
import { Curve, REWARD, TIME, TRAINING } from "../curves.js";
import { count, duration, percent, plural, precise } from "../format.js";
import { Empty } from "../parts.js";
import { link, stepLink } from "../route.js";
import { sum, unique } from "../steps.js";

export function Overview({ run, data: { metrics } }) {
  const { pending } = run.pulse.index;
  if (!metrics.length) return html`<${Empty}>No step has ended yet. <a href=${stepLink(run, -1)}>${plural(pending, "rollout")} so far</a><//>`;
  return html`
    <${Figures} run=${run} metrics=${metrics} />
    <div class="charts">
      ${[REWARD, TIME].map((curve) => html`<${Curve} ...${{ run, metrics, curve }} wide />`)}
      ${TRAINING.map((curve) => html`<${Curve} ...${{ run, metrics, curve }} />`)}
      <${ByHarness} run=${run} metrics=${metrics} />
    </div>`;
}

function Figures({ run, metrics }) {
  const [trained, validated] = ["reward", "val_reward"].map((key) => metrics.filter((each) => each[key] != null));
  const [last, val] = [trained.at(-1), validated.at(-1)];
  const total = (...keys) => sum(metrics.flatMap((each) => keys.map((key) => each[key] ?? 0)));
  const rollouts = total("rollouts", "val_rollouts");
  const since = (lines, key) => `${lines.length > 1 ? `from ${percent(lines[0][key])} ` : ""}at step ${lines[0].step}`;
  const figures = [
    val && ["Held-out solve rate", percent(val.val_reward), since(validated, "val_reward"), stepLink(run, val.step, { split: "val" })],
    last && ["Training solve rate", percent(last.reward), since(trained, "reward"), stepLink(run, last.step, { split: "train" })],
    last && ["Probability agreement", precise(last.pearson), `trainer and sampler, at lag ${last.lag}`, link(run, ["agreement"])],
    ["Rollouts", count(rollouts), `${count(rollouts - total("scored", "val_scored"))} unscored, in ${duration(total("seconds", "val_seconds"))}`, link(run, ["outcomes"])],
  ];
  return html`<div class="figures">
    ${figures.filter(Boolean).map(([label, value, note, href]) => html`<a class="card" href=${href}><span>${label}</span><b>${value}</b><small>${note}</small></a>`)}
  </div>`;
}

function ByHarness({ run, metrics }) {
  const series = unique(metrics.flatMap((each) => Object.keys(each.reward_by_harness ?? {}))).map((harness) => ({
    name: harness,
    points: metrics.map((each) => [each.step, each.reward_by_harness?.[harness]]),
    link: (step) => stepLink(run, step, { split: "train", harness }),
  }));
  return series.length > 0 && html`<${Chart} title="Solve rate by harness" series=${series} format=${percent} range=${[0, 1]} />`;
}
