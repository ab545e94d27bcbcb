// The frame around every view: which run, how it is doing, and its alarms.
import { html, render, useEffect, useErrorBoundary, useLayoutEffect } from "./vendor/htm-preact.js";
import { address, useResources, useTicks } from "./api.js";
import { duration, percent, words } from "./format.js";
import { Empty, Load, Tag } from "./parts.js";
import { link, stepLink, useRoute } from "./route.js";
import { Agreement } from "./views/agreement.js";
import { Behaviour } from "./views/behaviour.js";
import { Compare } from "./views/compare.js";
import { Config } from "./views/config.js";
import { Group } from "./views/group.js";
import { Outcomes } from "./views/outcomes.js";
import { Overview } from "./views/overview.js";
import { Rollout } from "./views/rollout.js";
import { Rollouts } from "./views/rollouts.js";
import { Tasks } from "./views/tasks.js";

/** By name: the view, its tab, and whether it is given the run's metrics and counts. */
const VIEWS = new Map([
  ["curves", [Overview, "Curves", true]],
  ["outcomes", [Outcomes, "Outcomes", true]],
  ["tasks", [Tasks, "Tasks"]],
  ["agreement", [Agreement, "Agreement", true]],
  ["behaviour", [Behaviour, "Behaviour", true]],
  ["rollouts", [Rollouts, "Rollouts"]],
  ["group", [Group, "Rollouts"]],
  ["rollout", [Rollout, "Rollouts"]],
  ["compare", [Compare, "Compare"]],
  ["config", [Config, "Config", true]],
]);

function App() {
  const route = useRoute();
  const { data, error } = useResources(["api/runs.json"]);
  useLayoutEffect(() => void scrollTo(0, 0), [route.path]);
  if (!data) return html`<p class="empty ${error ? "" : "loading"}">${error?.message ?? "Loading…"}</p>`;
  const runs = data[0].runs.map((name, number) => ({ name, number, live: data[0].live }));
  const run = route.run ? runs.find(({ name }) => name === route.run) : runs[0];
  if (!run) return html`<${Empty}>This dashboard has no run named ${route.run}. <a href="#/">See those it has.</a><//>`;
  return html`<${Frame} key=${run.name} named=${run} runs=${runs} route=${route} />`;
}

function Frame({ named, runs, route }) {
  const [ticks, refresh] = useTicks(named.live);
  const { data: [pulse] = [], error } = useResources([address(named, "pulse")], ticks);
  useEffect(() => void (document.title = `${named.name} · ${route.view} · lego-rl`), [route.view]);
  if (!pulse) return html`<p class="empty ${error ? "" : "loading"}">${error?.message ?? "Loading…"}</p>`;
  const version = [pulse.status.step, pulse.status.state, pulse.index.steps].join();
  const run = { ...named, pulse, refresh, version, ticks };
  return html`
    <${Header} run=${run} runs=${runs} route=${route} lost=${error} />
    <main>
      ${error && html`<p class="banner">The server has stopped. <code>lego-rl dashboard DIR</code> opens this run again.</p>`}
      ${pulse.index.indexed < 0.98 && pulse.index.pending > 0 &&
      html`<p class="banner">Indexing the rollouts: ${percent(pulse.index.indexed)}. Views fill in when that is done.</p>`}
      <${Alarms} run=${run} whole=${route.view === "curves"} />
      <${View} key=${route.view} run=${run} runs=${runs} route=${route} />
    </main>`;
}

function View({ run, runs, route }) {
  const [failure] = useErrorBoundary();
  const [view, , withData] = VIEWS.get(route.view) ?? [];
  if (failure || !view) return html`<${Empty}>${failure ? `This view failed: ${failure}` : "There is no such view."}<//>`;
  const show = (data) => html`<${view} run=${run} runs=${runs} data=${data} args=${route.args} query=${route.query} />`;
  return withData ? html`<${Load} run=${run} urls=${[address(run, "run")]}>${show}<//>` : show();
}

function Header({ run, runs, route, lost }) {
  const { state, step, steps, seconds_left: left, model } = run.pulse.status;
  const tabs = [...VIEWS].filter(([name, [, tab]]) => tab.toLowerCase() === name);
  const here = VIEWS.get(route.view)?.[1];
  const choose = (event) => (location.hash = link(runs[event.target.selectedIndex], [here?.toLowerCase() ?? "curves"]));
  return html`<header>
    <div class="bar">
      <a class="brand" href=${link(run, [])}><img src="icon.svg" alt="" />lego-rl</a>
      ${runs.length > 1
        ? html`<select aria-label="Run" onChange=${choose}>${runs.map(({ name }) => html`<option selected=${name === run.name}>${name}</option>`)}</select>`
        : html`<h1>${run.name}</h1>`}
      <span class="policy" title=${model}>${String(model ?? "").split("/").at(-1)}</span>
      <div class="progress">
        <${Tag} tone=${lost || !run.live ? "" : state}>${lost ? "offline" : run.live ? state : "static copy"}<//>
        <span>step ${step ?? 0} of ${steps}${state === "running" && left > 0 && ` · ${duration(left)} left`}</span>
        <progress value=${steps ? (step ?? 0) : 1} max=${steps || 1} />
      </div>
    </div>
    <nav class="tabs">
      ${tabs.map(([name, [, tab]]) => html`<a href=${link(run, [name])} aria-current=${tab === here}>${tab}</a>`)}
    </nav>
  </header>`;
}

function Alarms({ run, whole }) {
  const { alarms } = run.pulse.status;
  const names = alarms.map(({ name }) => words(name)).join(", ");
  if (!whole) return alarms.length > 0 && html`<a class="alarm" href=${link(run, [])}><b>Alarms:</b> ${names}</a>`;
  return alarms.map(
    (alarm) => html`<div class="alarm" role="alert">
      <b>Alarm: ${words(alarm.name)}.</b> ${alarm.evidence}
      <p>
        ${alarm.advice}${" "}
        ${alarm.rollout && html`<a href=${link(run, ["rollout", alarm.rollout])}>See an example</a>`}
        ${alarm.step != null && html`<a href=${stepLink(run, alarm.step)}>See step ${alarm.step}</a>`}
      </p>
    </div>`,
  );
}

const root = document.getElementById("app");
root.replaceChildren();
render(html`<${App} />`, root);
