// Why rollouts ended, and how many of each group solved its task.
import { html } from "../vendor/htm-preact.js";
import { Chart } from "../chart.js";
import { count, percent, words } from "../format.js";
import { Heading, Table } from "../parts.js";
import { link } from "../route.js";
import { Scope, Steps, sum, unique } from "../steps.js";

/** Cool colours for the endings that are graded, warm ones for those that have no reward. */
const ENDINGS = new Map(
  Object.entries({
    completed: "#5b8def", turn_limit: "#2bb3a3", context_limit: "#9a7be8", time_limit: "#7cc4e8", sandbox_limit: "#8aa35c",
    harness_exited: "#8b94a7", nothing_sampled: "#e8c33c", setup_failed: "#e5484d", engine_failed: "#f08c3a",
    grader_failed: "#e36fae", worker_lost: "#a8562f", unfinished: "#c9a27e",
  }),
);
const inOrder = (names) => unique([...ENDINGS.keys(), ...names]).filter((name) => names.includes(name));

export function Outcomes({ run, data, query }) {
  const steps = new Steps(run, data, query);
  const endings = inOrder(steps.keys("ended")).map((name) => ({
    ...steps.series(words(name), { ended: name }, (part) => part.ended[name]),
    colour: ENDINGS.get(name) ?? "gray",
  }));
  return html`
    <${Heading} title="Outcomes" note="Attempts that failed and were run again are counted too."><${Scope} steps=${steps} /><//>
    <div class="charts">
      <${Chart} title="Why rollouts ended" series=${endings} stacked wide legend />
      ${steps.scope.split === "train" && html`<${Groups} run=${run} data=${data} steps=${steps} />`}
    </div>
    <${Heading} title="Endings by harness" note="Over the whole run." />
    <${ByHarness} run=${run} endings=${data.endings.filter(([split]) => split === steps.scope.split)} />`;
}

function Groups({ run, data, steps }) {
  const counts = steps.keys("solved").map(Number).sort((a, b) => a - b);
  const size = Math.max(+data.config["loop.group_size"] || 1, ...counts);
  const shade = (n) => (n ? `color-mix(in oklab, var(--good) ${(100 * n) / size}%, var(--middling))` : "var(--bad)");
  const byStep = counts.map((n) => ({ ...steps.series(`${n} of ${size}`, { solved: n }, (part) => part.solved[n]), colour: shade(n) }));
  const parts = Object.values(data.steps).flat();
  const overall = Array.from({ length: size + 1 }, (_, n) => ({
    name: "Groups",
    colour: shade(n),
    points: [[n, sum(parts.map((part) => part.solved[n] ?? 0))]],
    link: () => link(run, ["rollouts", "solved", n]),
  }));
  return html`
    <${Chart} title="Groups by rollouts solved" series=${byStep} stacked wide legend />
    ${data.config.algorithm !== '"rlef"' &&
    html`<${Chart} title="Groups with signal" note="Their rewards differ, so their advantages are not all zero." wide
      series=${[steps.rate("With signal", "signal")]} format=${percent} range=${[0, 1]} />`}
    <${Chart} title="Rollouts solved per group" note="Groups over the whole run, of every harness." series=${overall} stacked wide legend=${false} axis="Solved:" />`;
}

function ByHarness({ run, endings }) {
  const names = inOrder(endings.map(([, , name]) => name));
  const cell = (own, name) => {
    const [, , , n, key] = own.find(([, , each]) => each === name) ?? [];
    const share = percent(n / sum(own.map(([, , , each]) => each)));
    return html`<td>${n ? html`<a href=${link(run, ["rollouts", "ending", key])}>${count(n)}</a> <small>${share}</small>` : "–"}</td>`;
  };
  return html`<${Table} head=${["Harness", ...names.map(words)]}>
    ${[...Map.groupBy(endings, ([, harness]) => harness)].map(
      ([harness, own]) => html`<tr><td>${harness}</td>${names.map((name) => cell(own, name))}</tr>`,
    )}
  <//>`;
}
