// Fetches JSON resources. What is shown stays until its successor has arrived.
import { useEffect, useLayoutEffect, useRef, useState } from "./vendor/htm-preact.js";

const POLL_MS = 2000;

export const address = (run, ...parts) => `api/${run.number}/${parts.map(encodeURIComponent).join("/")}.json`;

async function load(url) {
  const response = await fetch(url);
  if (!response.ok) throw Object.assign(new Error(`The server answered ${response.status}.`), { status: response.status });
  return response.json();
}

/** `data` is a list with one value for each address. They are fetched again when `version` changes. */
export function useResources(urls, version) {
  const key = urls.join(" ");
  const [state, setState] = useState({});
  const requests = useRef({ sent: 0, shown: 0 }).current;
  requests.key = key;
  useLayoutEffect(() => {
    const number = ++requests.sent;
    // An answer is wanted even if a newer request is under way, or a slow server would never be heard.
    function show(update) {
      if (requests.key !== key || number < requests.shown) return;
      requests.shown = number;
      setState(update);
    }
    Promise.all(urls.map(load)).then(
      (data) => show({ key, data }),
      (error) => show((old) => ({ key, error, data: old.key === key ? old.data : undefined })),
    );
  }, [key, version]);
  return state.key === key ? state : {};
}

/** A number that grows every few seconds while the page is visible, and the means to raise it at once. */
export function useTicks(enabled) {
  const [ticks, setTicks] = useState(0);
  const tick = () => setTicks((count) => count + 1);
  useEffect(() => {
    const timer = enabled && setInterval(() => document.hidden || tick(), POLL_MS);
    return () => clearInterval(timer);
  }, [enabled]);
  return [ticks, tick];
}

export async function sendFlag(run, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${run.number}/flag`, options);
  if (!response.ok) throw new Error(await response.text());
}
