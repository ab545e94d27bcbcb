// Flags a task, which puts it on the run's exclusion list.
import { html, useState } from "./vendor/htm-preact.js";
import { sendFlag } from "./api.js";
import { Tag } from "./parts.js";

export function Flag({ run, task }) {
  const [editing, setEditing] = useState(false);
  const [error, setError] = useState();
  const flag = run.pulse.flags[task];

  function send(flagged, note) {
    setEditing(false);
    setError();
    sendFlag(run, { task, flagged, note }).then(run.refresh, (failure) => setError(failure.message));
  }
  function submit(event) {
    event.preventDefault();
    send(true, event.target.elements.note.value);
  }

  return html`<div class="flag">
    ${error && html`<span class="bad" role="alert">${error}</span>`}
    ${flag && html`<${Tag} tone="unscored">${flag.ours ? "flagged" : "excluded by hand"}${flag.note && `: ${flag.note}`}<//>`}
    ${run.live && flag?.ours && html`<button onClick=${() => send(false)}>Remove flag</button>`}
    ${run.live && !flag && !editing && html`<button onClick=${() => setEditing(true)}>Flag task</button>`}
    ${editing &&
    html`<form onSubmit=${submit}>
      <input name="note" maxlength="200" placeholder="Why? (optional)" aria-label="Reason" ref=${(input) => input?.focus()} />
      <button class="primary">Exclude from training</button>
      <button type="button" onClick=${() => setEditing(false)}>Cancel</button>
    </form>`}
  </div>`;
}
