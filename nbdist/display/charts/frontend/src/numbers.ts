import { formatValue } from "./panels/format";

const [MIN_DIGITS, MAX_DIGITS] = [4, 8];

/** Uses the fewest significant digits at which values that are shown together differ. */
export function formatNumbers(values: number[]): string[] {
  const formatAll = (digitCount: number) =>
    values.map((value) =>
      Number.isFinite(value) ? formatValue(value, "", digitCount) : value.toLocaleString("en"),
    );
  const distinctCount = new Set(formatAll(MAX_DIGITS)).size;
  let digitCount = MIN_DIGITS;
  while (new Set(formatAll(digitCount)).size < distinctCount) digitCount += 1;
  return formatAll(digitCount);
}
