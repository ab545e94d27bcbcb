// The config of the latest launch, by section.
import { html } from "../vendor/htm-preact.js";
import { Heading } from "../parts.js";

export function Config({ data: { config } }) {
  const sections = Map.groupBy(Object.entries(config), ([key]) => (key.includes(".") ? key.split(".")[0] : "run"));
  return html`
    <${Heading} title="Config" note="The latest launch, with every default filled in. Values that look like secrets are hidden." />
    <div class="settings">
      ${[...sections].map(
        ([name, entries]) => html`<section class="card">
          <h3>${name}</h3>
          <dl>${entries.map(([key, value]) => html`<div><dt>${key.slice(key.indexOf(".") + 1)}</dt><dd>${value}</dd></div>`)}</dl>
        </section>`,
      )}
    </div>`;
}
