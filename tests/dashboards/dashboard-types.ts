// The type of a dashboard's JSON, built from Grafana's types.
// check-types.ts appends each dashboard to a copy of this file, and compiles the result.
import type * as schema from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";
// `grafana-10` is @grafana/schema 10. Later versions have no type for Prometheus queries.
import type { PrometheusDataQuery } from "grafana-10/dist/esm/raw/composable/prometheus/dataquery/x/PrometheusDataQuery_types.gen";

/** Replaces each string enum in T with its string values, since JSON cannot name an enum's member. */
type Json<T> = unknown extends T ? T : T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

type With<T, Changes> = Omit<T, keyof Changes> & Changes;

/** An entry of `overrides[].properties`. Its value has the type of the same key in `fieldConfig.defaults`. */
type Property<Config, Prefix extends string> = {
  [K in keyof Config & string]-?: { id: `${Prefix}${K}`; value: Config[K] };
}[keyof Config & string];

/** Grafana fills in the options that a panel leaves out. */
type Panel<Options, Custom> = With<
  schema.Panel,
  {
    options: Partial<Options>;
    targets: PrometheusDataQuery[];
    fieldConfig: {
      defaults: With<schema.FieldConfig, { custom?: Partial<Custom> }>;
      overrides: { matcher: schema.MatcherConfig; properties: (Property<schema.FieldConfig, ""> | Property<Custom, "custom.">)[] }[];
    };
  }
>;

export interface Panels {
  row: schema.RowPanel;
  stat: Panel<stat.Options, {}>;
  table: Panel<table.Options, schema.TableFieldOptions>;
  timeseries: Panel<timeseries.Options, schema.GraphFieldConfig>;
}

/** The schema leaves these keys to the Prometheus data source. */
interface PrometheusAnnotation extends schema.AnnotationQuery {
  expr: string;
  step: string;
  useValueForTime: boolean;
  titleFormat: string;
  tagKeys: string;
}

export type Dashboard = With<schema.Dashboard, { annotations: { list: PrometheusAnnotation[] } }>;

export declare function check<T>(value: Json<T>): void;
