// Small pieces of every view. Text only ever becomes text nodes: nothing here, or anywhere, parses it as markup.
import { html, useState } from "./vendor/htm-preact.js";
import { useResources } from "./api.js";
import { count, number } from "./format.js";
import { relink } from "./route.js";

export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;

export const Tag = ({ tone = "", title, children }) => html`<span class="tag ${tone}" title=${title}>${children}</span>`;

export const Heading = ({ title, note, children }) => html`
  <div class="heading">
    <div><h2>${title}</h2>${note && html`<p>${note}</p>`}</div>
    <div class="controls">${children}</div>
  </div>`;

/** Calls its child with the resources at `urls`, once they are there. */
export function Load({ run, urls, version = run.version, children }) {
  const { data, error } = useResources(urls, version);
  if (data) return children(...data);
  if (!error) return html`<p class="empty loading">Loading…</p>`;
  const missing = run.live ? "The run has nothing at this address, or not yet." : "This copy does not include it.";
  return html`<${Empty}>${error.status === 404 ? missing : error.message}<//>`;
}

/** Links that set one key of the query. Each option is a value and its label. */
export const Choice = ({ name, value, options, resets = {} }) => html`
  <nav class="choice">
    ${options.map(
      ([option, label]) =>
        html`<a href=${relink({ ...resets, [name]: option })} aria-current=${(option ?? "") === (value ?? "")}>${label}</a>`,
    )}
  </nav>`;

export const outcome = (reward) => (reward == null ? "unscored" : reward >= 1 ? "solved" : "unsolved");

export function Reward({ reward }) {
  const partial = reward != null && reward !== 0 && reward !== 1;
  return html`<${Tag} tone=${outcome(reward)}>${partial ? `reward ${number(reward)}` : outcome(reward)}<//>`;
}

/** Long text shows its beginning until asked: one tool result can be megabytes. */
export function Clipped({ text, limit = 1200, tone = "" }) {
  const [whole, setWhole] = useState(false);
  const start = text.slice(0, limit).split("\n").slice(0, Math.ceil(limit / 60)).join("\n");
  const cut = !whole && text.length > start.length + 80;
  return html`<div class="clipped">
    <pre class=${tone}>${cut ? start : text}</pre>
    ${cut && html`<button class="quiet" onClick=${() => setWhole(true)}>Show all ${count(text.length)} characters</button>`}
  </div>`;
}

/** Calls its child with one page of `items`. The page's number is in the address. */
export function Paged({ items, size, query, children }) {
  const pages = Math.max(Math.ceil(items.length / size), 1);
  const page = Math.min(Math.max(Math.floor(+query.page) || 1, 1), pages);
  return html`${children(items.slice((page - 1) * size, page * size))}
  ${pages > 1 &&
  html`<nav class="pager">
    ${page > 1 && html`<a href=${relink({ page: page - 1 })}>← Previous</a>`}
    <span>Page ${page} of ${pages}</span>
    ${page < pages && html`<a href=${relink({ page: page + 1 })}>Next →</a>`}
  </nav>`}`;
}

export const Table = ({ head, children }) => html`
  <div class="card scroll">
    <table>
      <thead><tr>${head.map((cell) => html`<th>${cell}</th>`)}</tr></thead>
      <tbody>${children}</tbody>
    </table>
  </div>`;

/** Each fact is a label and a value. Those without a value are left out. */
export const Facts = ({ facts }) => html`
  <dl class="facts">
    ${facts.map(([label, value]) => value != null && html`<div><dt>${label}</dt><dd>${value}</dd></div>`)}
  </dl>`;
