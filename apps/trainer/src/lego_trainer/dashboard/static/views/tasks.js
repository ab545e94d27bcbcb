// Each task's solve rate, every time that it came up.
import { html } from "../vendor/htm-preact.js";
import { address } from "../api.js";
import { count } from "../format.js";
import { Choice, Empty, Heading, Load, Paged } from "../parts.js";
import { link, relink } from "../route.js";
import { SPLITS } from "../steps.js";

const PAGE = 120;
const MOST_VISITS = 14;
const TRENDS = {
  improved: "solved more at the last visit than at the first",
  regressed: "solved less at the last visit than at the first",
  mixed: "sometimes solved, with no change or only one visit",
  never: "no rollout solved it",
  always: "every rollout solved it",
  unscored: "no rollout could be scored",
  flagged: "on the exclusion list",
};

export const Tasks = ({ run, query }) =>
  html`<${Load} run=${run} urls=${[address(run, "tasks")]}>${(grid) => html`<${Grid} run=${run} grid=${grid} query=${query} />`}<//>`;

function Grid({ run, grid, query }) {
  const split = query.split === "val" || (!query.split && !grid.train.length) ? "val" : "train";
  const having = (trend) => grid[split].filter((task) => (trend === "flagged" ? run.pulse.flags[task.key] : task.trend === trend));
  const wanted = (query.find ?? "").toLowerCase();
  const tasks = (query.trend ? having(query.trend) : grid[split]).filter(({ task }) => task.toLowerCase().includes(wanted));
  const note = `A cell is ${split === "val" ? "a validation" : "an epoch"}, and shows how many of its rollouts solved the task.`;
  return html`
    <${Heading} title="Tasks" note=${note}>
      <input type="search" placeholder="Find a task" aria-label="Find a task" value=${query.find ?? ""}
        onInput=${(event) => location.replace(relink({ find: event.target.value || null, page: null }))} />
      <${Choice} name="split" value=${split} options=${SPLITS} resets=${{ page: null }} />
    <//>
    <div class="figures trends">
      ${Object.entries(TRENDS).map(([trend, rule]) => {
        const [n, chosen] = [having(trend).length, query.trend === trend];
        return (n > 0 || trend !== "unscored") &&
          html`<a class="card" href=${relink({ trend: chosen ? null : trend, page: null })} aria-current=${chosen}>
            <span>${trend}</span><b>${count(n)}</b><small>${rule}</small>
          </a>`;
      })}
    </div>
    ${!tasks.length && html`<${Empty}>No task matches.<//>`}
    <${Paged} items=${tasks} size=${PAGE} query=${query}>
      ${(page) => page.length > 0 && html`<${Page} run=${run} tasks=${page} />`}
    <//>`;
}

function Page({ run, tasks }) {
  const columns = Math.min(Math.max(...tasks.map(({ visits }) => visits.length)), MOST_VISITS);
  return html`<div class="card task-grid ${columns > 4 ? "long" : ""}">
    ${tasks.map(({ task, key, visits }) => html`<${Task} ...${{ run, task, visits, columns }} id=${key} />`)}
  </div>`;
}

const Task = ({ run, task, id, visits, columns }) => html`<div class="task">
  <a href=${link(run, ["rollouts", "task", id])} title=${task} class=${run.pulse.flags[id] ? "excluded" : ""}>${task}</a>
  ${visits.length > MOST_VISITS && html`<small>+${visits.length - MOST_VISITS}</small>`}
  ${visits.slice(-MOST_VISITS).map(([step, solved, scored]) => {
    const tone = solved ? `color-mix(in oklab, var(--good) ${(100 * solved) / scored}%, var(--middling))` : "var(--bad)";
    return html`<a class="cell" style=${scored ? { "--tone": tone } : {}} title="Step ${step}: ${solved} of ${scored} solved"
      href=${link(run, ["group", "task", id], { step })}>${scored ? `${solved}/${scored}` : "–"}</a>`;
  })}
  ${Array.from({ length: columns - visits.length }, () => html`<span class="cell" />`)}
</div>`;
