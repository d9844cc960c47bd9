// Sizes, times and foreign names, written as the commands write them.

export const MIB = 2 ** 20;
const GIB = 2 ** 30;

const AS_PYTHON = { roundingMode: "halfEven", useGrouping: false };
const WHOLE = new Intl.NumberFormat("en", { ...AS_PYTHON, maximumFractionDigits: 0 });
const TENTHS = new Intl.NumberFormat("en", { ...AS_PYTHON, minimumFractionDigits: 1, maximumFractionDigits: 1 });

export function size(bytes) {
  if (bytes === null) return "unknown";
  return bytes >= GIB ? `${TENTHS.format(bytes / GIB)} GiB` : `${Math.floor(bytes / MIB)} MiB`;
}

export function share({ used, size: whole }) {
  return `${used >= GIB && whole >= GIB ? TENTHS.format(used / GIB) : size(used)} of ${size(whole)}`;
}

export const percent = (ratio) => `${WHOLE.format(ratio * 100)}%`;

export const secondsBetween = (earlier, later) => (Date.parse(later) - Date.parse(earlier)) / 1000;

export function span(seconds) {
  if (seconds < 120) return `${Math.max(0, Math.round(seconds))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 2 * 86400 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
}

const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const DATE_AND_TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function clock(time) {
  const moment = new Date(time);
  if (Number.isNaN(moment.getTime())) return time; // from a history file that was edited
  return (moment.toDateString() === new Date().toDateString() ? TIME : DATE_AND_TIME).format(moment);
}

// Spells out control characters, so that a name can neither hide nor reorder the words around it.
export function printable(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length > 4 ? `\\U${code.padStart(8, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}
