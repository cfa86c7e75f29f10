/** Numbers as text, for ticks and for the values under the pointer. */

const formats = new Map<string, Intl.NumberFormat>();

/** Caches the formats, which take much longer to create than to use. */
function formatDigits(value: number, digitCount: number, notation: "standard" | "compact"): string {
  const key = `${digitCount} ${notation}`;
  const format =
    formats.get(key) ??
    new Intl.NumberFormat("en-US", { maximumSignificantDigits: digitCount, notation });
  formats.set(key, format);
  return format.format(value || 0);
}

function formatNumber(value: number, digitCount: number): string {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-4 || magnitude >= 1e9)) {
    return Number(value.toPrecision(digitCount)).toExponential().replace("+", "");
  }
  return formatDigits(value, Math.max(digitCount, magnitude.toFixed().length), "standard");
}

export function formatValue(value: number, unit: string, digitCount: number): string {
  if (unit === "bytes") {
    const [divisor, suffix] = Math.abs(value) >= 1e9 ? [1e9, "GB"] : [1e6, "MB"];
    return `${formatNumber(value / divisor, digitCount)} ${suffix}`;
  }
  return unit ? `${formatNumber(value, digitCount - 1)}${unit}` : formatNumber(value, digitCount);
}

/** Abbreviates round numbers, as in 250K. */
export function formatTick(value: number, unit: string): string {
  const isRound = Number(value.toPrecision(3)) === value;
  const isCompact = !unit && isRound && Math.abs(value) >= 1e3 && Math.abs(value) < 1e15;
  return isCompact ? formatDigits(value, 4, "compact") : formatValue(value, unit, 14);
}

export function formatStep(step: number): string {
  return formatDigits(step, 16, "standard");
}

/** Gives seconds below two minutes, and otherwise h:mm:ss or m:ss. */
export function formatDuration(seconds: number, decimalCount: number): string {
  const total = Number(Math.abs(seconds).toFixed(decimalCount));
  const sign = seconds < 0 && total ? "-" : "";
  if (total < 120) return `${sign}${total} s`;
  const padNumber = (value: number) => `${value < 10 ? "0" : ""}${value}`;
  const [hours, minutes] = [Math.floor(total / 3600), Math.floor(total / 60) % 60];
  const prefix = hours ? `${hours}:${padNumber(minutes)}` : minutes;
  return `${sign}${prefix}:${padNumber(Number((total % 60).toFixed(decimalCount)))}`;
}
