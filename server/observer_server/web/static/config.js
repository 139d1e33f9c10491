// A run's config as flat text, by dotted path.

export function flatten(config, prefix = "", flat = new Map()) {
  for (const [key, value] of Object.entries(config)) {
    const nested = value !== null && typeof value === "object" && !Array.isArray(value) && Object.keys(value).length;
    if (nested && !JSON.isRawJSON?.(value)) flatten(value, `${prefix}${key}.`, flat);
    else flat.set(prefix + key, typeof value === "string" ? value : JSON.stringify(value));
  }
  return flat;
}

/** The paths at which flat configs disagree. Those that the most configs have come first. */
export function differing(configs) {
  const values = new Map();
  for (const config of configs) {
    for (const [path, text] of config) (values.get(path) ?? values.set(path, []).get(path)).push(text);
  }
  const differs = (texts) => texts.length < configs.length || texts.some((text) => text !== texts[0]);
  const found = [...values].filter(([, texts]) => differs(texts));
  return found.sort(([, a], [, b]) => b.length - a.length).map(([path]) => path);
}
