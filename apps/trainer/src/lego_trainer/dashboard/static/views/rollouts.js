// The rollouts behind an aggregate: one of the index's lists, narrowed by the query.
import { html } from "../vendor/htm-preact.js";
import { address } from "../api.js";
import { activeFilters, narrow } from "../filters.js";
import { Flag } from "../flag.js";
import { count, duration, plural, words } from "../format.js";
import { Choice, Empty, Heading, Load, Paged, Reward, Table, Tag, outcome } from "../parts.js";
import { link, relink, stepLink } from "../route.js";

const PAGE = 50;
const PENDING = "-1";
const ORDERS = new Map([["turns", "Turns"], ["sampled_tokens", "Sampled tokens"], ["seconds", "Time"]]);

export const groupLink = (run, row) =>
  row.split === "train" ? link(run, ["group", "group", row.batch]) : link(run, ["group", "task", row.key], { step: row.step });

export function Rollouts({ run, args, query }) {
  const [kind, value] = args.length > 1 ? args : ["step", String(run.pulse.status.step ?? PENDING)];
  const version = value === PENDING ? `${run.version},${run.pulse.index.rollouts}` : run.version;
  return html`<${Load} run=${run} urls=${[address(run, "list", kind, value)]} version=${version}>
    ${(list) => html`<${List} ...${{ run, kind, value, query }} ...${list} />`}
  <//>`;
}

function title(kind, value, [first]) {
  if (kind === "step") return value === PENDING ? "Not in a step yet" : `Step ${value}`;
  if (kind === "solved") return `Groups with ${value} solved`;
  if (kind === "group" || !first) return `${kind} ${value}`;
  return kind === "task" ? first.task : `${first.harness}: ${words(first.termination)}`;
}

function List({ run, kind, value, query, rollouts, whole }) {
  const order = ORDERS.has(query.sort) ? (a, b) => b[query.sort] - a[query.sort] : (a, b) => (a.id < b.id ? -1 : 1);
  const rows = narrow(rollouts, query).toSorted(order);
  const cut = whole ? "" : `, among the latest ${rollouts.length}; each step's own list is whole`;
  const note = `${plural(rows.length, "rollout")}, ${rows.filter((row) => row.reward >= 1).length} solved${cut}.`;
  const outcomes = [[null, "All"], ["solved", "Solved"], ["unsolved", "Unsolved"], ["unscored", "Unscored"]];
  return html`
    <${Heading} title=${title(kind, value, rollouts)} note=${note}>
      ${activeFilters(query).map(({ key, label }) => key !== "outcome" && html`<a class="chip" href=${relink({ [key]: null, page: null })}>${label} ✕</a>`)}
      <${Choice} name="outcome" value=${query.outcome} options=${outcomes} resets=${{ page: null }} />
      ${kind === "step" && html`<${Neighbours} run=${run} step=${+value} query=${query} />`}
      ${kind === "task" && rollouts.length > 0 && html`<${Flag} run=${run} task=${value} />`}
    <//>
    ${rows.length ? html`<${Groups} run=${run} rows=${rows} /><${Rows} run=${run} rows=${rows} query=${query} />` : html`<${Empty}>No rollout matches.<//>`}`;
}

function Neighbours({ run, step, query }) {
  const [last, kept] = [run.pulse.status.step ?? -1, { ...query, page: null }];
  const before = step < 0 ? last : step - 1;
  return html`<nav class="choice">
    ${before >= 0 && html`<a href=${stepLink(run, before, kept)}>← Step ${before}</a>`}
    ${step >= 0 && step < last && html`<a href=${stepLink(run, step + 1, kept)}>Step ${step + 1} →</a>`}
    ${step === last && run.pulse.index.pending > 0 && html`<a href=${stepLink(run, PENDING)}>${count(run.pulse.index.pending)} newer →</a>`}
  </nav>`;
}

function Groups({ run, rows }) {
  const groups = [...Map.groupBy(rows.filter((row) => row.split === "train"), (row) => row.batch).values()].slice(0, 64);
  return groups.length > 0 && html`<div class="groups">
    ${groups.map(
      (members) => html`<a class="card" href=${groupLink(run, members[0])} title="Group ${members[0].batch}, side by side">
        <span>${members[0].task}</span>
        <div>${members.map((row) => html`<i class="dot ${outcome(row.reward)}" />`)}</div>
      </a>`,
    )}
  </div>`;
}

function Rows({ run, rows, query }) {
  const sorters = [...ORDERS].map(([key, label]) => {
    const chosen = query.sort === key;
    return html`<a href=${relink({ sort: chosen ? null : key, page: null })}>${label}${chosen ? " ↓" : ""}</a>`;
  });
  return html`<${Paged} items=${rows} size=${PAGE} query=${query}>
    ${(page) => html`<${Table} head=${["Rollout", "Outcome", "Task", "Harness", "Step", "Ended", ...sorters]}>
      ${page.map((row) => html`<${Row} run=${run} row=${row} />`)}
    <//>`}
  <//>`;
}

const Row = ({ run, row }) => html`<tr>
  <td><a href=${link(run, ["rollout", row.id])}>${row.id}</a></td>
  <td>
    <${Reward} reward=${row.reward} />
    ${row.flags?.length > 0 && html`<${Tag} tone="unsolved">tampering<//>`}
    ${["retried", "superseded"].includes(row.state) && html`<${Tag}>${row.state}<//>`}
  </td>
  <td><a class="plain" href=${link(run, ["rollouts", "task", row.key])}>${row.task}</a></td>
  <td>${row.harness}</td>
  <td>${row.step ?? "–"}</td>
  <td title=${row.error}>${words(row.termination)}</td>
  <td>${count(row.turns)}</td><td>${count(row.sampled_tokens)}</td><td>${duration(row.seconds)}</td>
</tr>`;
