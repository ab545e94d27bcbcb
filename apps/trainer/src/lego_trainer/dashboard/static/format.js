// Numbers and names as text. A missing number is a dash.
const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

export const percent = orDash((value) => `${+(100 * value).toFixed(Math.abs(value) < 0.1 ? 2 : 1)}%`);

export const count = orDash((value) => value.toLocaleString("en-US"));

export const precise = orDash((value) => `${+value.toFixed(5)}`);

export const number = orDash((value) => {
  const size = Math.abs(value);
  if (size >= 1e6) return `${+(value / 1e6).toPrecision(3)}M`;
  if (size >= 1e4) return `${+(value / 1e3).toPrecision(3)}k`;
  if (size && size < 1e-3) return (+value.toPrecision(2)).toExponential();
  return `${+value.toPrecision(size >= 1000 ? 4 : 3)}`;
});

export const signed = orDash((value) => (value > 0 ? "+" : "") + number(value));

export const duration = orDash((seconds) => {
  if (seconds < 180) return `${+seconds.toPrecision(3)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${+(seconds / 3600).toFixed(1)} h`;
});

export const words = (name) => String(name).replaceAll("_", " ");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
