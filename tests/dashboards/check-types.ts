// Prints TypeScript that compiles only if the dashboards have Grafana's types. Drawing would not notice a misspelt option.
//
// Usage, in this folder: node check-types.mjs SCHEMA_PACKAGE
import { readFileSync } from "node:fs";

/** One statement for each panel, so that an error points at the panel. */
function statementsOf(name: string): string[] {
  const dashboard: { panels: { type: string }[] } = JSON.parse(readFileSync(`../../dashboards/${name}.json`, "utf8"));
  const panels = dashboard.panels.map((panel) => `check<Panels["${panel.type}"]>(${JSON.stringify(panel)});`);
  return [`check<Dashboard>(${JSON.stringify({ ...dashboard, panels: [] })});`, ...panels];
}

const statements = ["fleet", "node"].flatMap(statementsOf);
console.log(readFileSync("dashboard-types.ts", "utf8").replaceAll('"@grafana/schema', `"${process.argv[2]}`));
console.log(statements.join("\n"));

// A type that fails to resolve accepts anything. So a misspelt key or value of each type must be an error.
for (const word of ["graphTooltip", "colorMode", "fillOpacity", "showHeader", "legendFormat", "absolute", "color-text"]) {
  const statement = statements.find((statement) => statement.includes(`"${word}"`));
  console.log(`// @ts-expect-error\n${statement?.replace(`"${word}"`, `"${word}X"`)}`);
}
