// Figures as people read them. One that was not measured is a dash.

const measured = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const digits = (value, count) =>
  value.toLocaleString("en-US", { minimumSignificantDigits: count, maximumSignificantDigits: count });

export const duration = measured((seconds) => {
  if (seconds >= 0.9995) return `${digits(seconds, 3)} s`;
  return seconds >= 0.0009995 ? `${digits(seconds * 1e3, 3)} ms` : `${digits(seconds * 1e6, 3)} µs`;
});

export const speedup = measured((factor) => (factor < 0.01 ? "<0.01×" : `${factor.toFixed(2)}×`));

export const share = measured((fraction) => `${Math.round(100 * fraction)}%`);

export const relativeError = measured((error) => {
  if (error === 0) return "0";
  return error < 1e-5 ? "<0.001%" : `${digits(100 * error, 2)}%`;
});

export const memory = measured((bytes) =>
  bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`,
);

export const count = measured((number) => number.toLocaleString("en-US"));

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}
