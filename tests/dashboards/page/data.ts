// Turns a panel's queries into the data frames that it draws, as Grafana's server and its panel runner do.
import * as grafana from "@grafana/data";
import type { PromQuery } from "@grafana/prometheus";
import type { GridPos } from "@grafana/schema";
import { transformV2 } from "prometheus-results";
import { lastValueFrom } from "rxjs";

import type { View } from "../drawn";

export interface Panel<Options = unknown> {
  id: number;
  type: "row" | "stat" | "table" | "timeseries";
  title: string;
  gridPos: GridPos;
  targets?: PromQuery[];
  transformations?: grafana.DataTransformerConfig[];
  fieldConfig: grafana.FieldConfigSource;
  options: Options;
}

type Sample = [seconds: number, value: string];
type Series = { metric: grafana.Labels } & ({ value: Sample } | { values: Sample[] });

const STEP_SECONDS = 15;
export const theme = grafana.createTheme({ colors: { mode: "dark" } });

grafana.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(grafana.standardTransformers))].map(
    (transformer) =>
      ({ id: transformer.id, name: transformer.name, transformation: async () => transformer }) as grafana.TransformerRegistryItem,
  ),
);

async function query(target: PromQuery, view: View): Promise<grafana.DataFrame[]> {
  const variables: Record<string, string> = {
    job: view.job,
    instance: view.instance,
    mount: ".+",
    __range: `${view.to - view.from}s`,
    __rate_interval: "1m",
  };
  const expr = target.expr.replace(/\$([a-z_]+)/g, (_, name: string) => variables[name]);
  const times = target.instant ? `time=${view.to}` : `start=${view.from}&end=${view.to}&step=${STEP_SECONDS}`;
  const response = await fetch(`/api/v1/${target.instant ? "query" : "query_range"}?${times}&query=${encodeURIComponent(expr)}`);
  if (!response.ok) throw new Error(`${expr}: ${await response.text()}`);
  const result: Series[] = (await response.json()).data.result;
  if (result.length === 0) return [{ refId: target.refId, length: 0, fields: [] }];
  return result.map((series) => toFrame(series, target, view));
}

function toFrame(series: Series, target: PromQuery, view: View): grafana.DataFrame {
  const samples = new Map("value" in series ? [series.value] : series.values);
  const steps = Math.floor((view.to - view.from) / STEP_SECONDS) + 1;
  // A graph needs a null for each missing sample. Otherwise it bridges the gap.
  const times = target.instant ? [...samples.keys()] : Array.from({ length: steps }, (_, step) => view.from + step * STEP_SECONDS);
  const legend = target.legendFormat?.replace(/\{\{(\w+)\}\}/g, (_, label: string) => series.metric[label] ?? "");
  return {
    refId: target.refId,
    length: times.length,
    fields: [
      { name: "Time", type: grafana.FieldType.time, config: {}, values: times.map((time) => time * 1000) },
      {
        name: "Value",
        type: grafana.FieldType.number,
        labels: series.metric,
        config: { displayNameFromDS: legend },
        values: times.map((time) => (samples.has(time) ? Number(samples.get(time)) : null)),
      },
    ],
  };
}

/** Grafana applies only the properties in its registry. The npm packages leave that registry empty. */
function registryFor({ defaults: { custom, ...standard }, overrides }: grafana.FieldConfigSource) {
  const ids = new Set([
    ...Object.keys(standard),
    ...Object.keys(custom ?? {}).map((key) => `custom.${key}`),
    ...overrides.flatMap((override) => override.properties.map((property) => property.id)),
  ]);
  const withBase = ({ mode, steps: [base, ...steps] }: grafana.ThresholdsConfig) => ({
    mode,
    steps: [{ ...base, value: -Infinity }, ...steps],
  });
  const unused = () => null;
  return new grafana.FieldConfigOptionsRegistry(() =>
    [...ids].map((id) => ({
      id,
      name: id,
      path: id.replace("custom.", ""),
      isCustom: id.startsWith("custom."),
      process: (value) => (id === "thresholds" && value ? withBase(value) : value),
      shouldApply: (field) => field.type !== grafana.FieldType.time,
      editor: unused,
      override: unused,
    })),
  );
}

export async function loadFrames(panel: Panel, view: View): Promise<grafana.DataFrame[]> {
  if (!panel.targets) return [];
  const answers = await Promise.all(panel.targets.map((target) => query(target, view)));
  const request = { targets: panel.targets, app: "dashboard" } as grafana.DataQueryRequest<PromQuery>;
  const { data } = transformV2({ data: answers.flat() }, request, {});
  const fieldConfig = structuredClone(panel.fieldConfig);
  if (panel.type === "timeseries") fieldConfig.defaults.custom = { drawStyle: "line", lineWidth: 1, ...fieldConfig.defaults.custom };
  const frames = grafana.applyFieldOverrides({
    data: await lastValueFrom(grafana.transformDataFrame(panel.transformations ?? [], data)),
    fieldConfig,
    fieldConfigRegistry: registryFor(fieldConfig),
    replaceVariables: (text) => text,
    theme,
    timeZone: "utc",
  });
  // A table takes its column names from this cache.
  grafana.cacheFieldDisplayNames(frames);
  return frames;
}
