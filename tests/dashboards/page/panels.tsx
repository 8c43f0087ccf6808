// Grafana's panel plugins are not on npm. These stand-ins draw with the components that the plugins use.
import { type DataFrame, dateTime, getFieldDisplayValues, type ReduceDataOptions } from "@grafana/data";
import type { VizLegendOptions, VizTextDisplayOptions } from "@grafana/schema";
import * as ui from "@grafana/ui";
import { TableNG } from "@grafana/ui/unstable";

import type { View } from "../drawn";
import { type Panel, theme } from "./data";

interface Props<Options> {
  panel: Panel<Options>;
  frames: DataFrame[];
  view: View;
  width: number;
  height: number;
}

interface StatOptions {
  reduceOptions: ReduceDataOptions;
  colorMode: ui.BigValueColorMode;
  graphMode: ui.BigValueGraphMode;
  textMode: ui.BigValueTextMode;
  text?: VizTextDisplayOptions;
}

interface TableOptions {
  sortBy: ui.TableSortByFieldState[];
}

interface GraphOptions {
  legend: VizLegendOptions;
}

function Stat({ panel: { options, fieldConfig }, frames, width, height }: Props<StatOptions>) {
  const { reduceOptions, ...style } = options;
  const values = getFieldDisplayValues({ data: frames, reduceOptions, fieldConfig, theme, replaceVariables: (text) => text });
  return values.map(({ display }, index) => (
    <ui.BigValue key={index} {...style} value={display} theme={theme} width={width} height={height / values.length} />
  ));
}

function Table({ panel, frames, width, height }: Props<TableOptions>) {
  if (frames.length > 1) throw new Error(`the queries of "${panel.title}" did not merge into one table`);
  return <TableNG data={frames[0]} sortBy={panel.options.sortBy} width={width} height={height} />;
}

function Graph({ panel, frames, view, width, height }: Props<GraphOptions>) {
  const range = { from: dateTime(view.from * 1000), to: dateTime(view.to * 1000) };
  const filled = frames.filter((frame) => frame.length > 0);
  filled.forEach((frame, index) => Object.assign(frame.fields[1].state ?? {}, { seriesIndex: index }));
  const timeRange = { ...range, raw: range };
  return <ui.TimeSeries frames={filled} legend={panel.options.legend} timeRange={timeRange} timeZone="utc" width={width} height={height} />;
}

export function PanelBody(props: Props<unknown>) {
  const { panel, frames, height } = props;
  if (panel.type === "stat") return <Stat {...(props as Props<StatOptions>)} />;
  if (frames.every((frame) => frame.length === 0)) {
    const style = { height, display: "grid", placeItems: "center", color: theme.colors.text.secondary };
    return <div style={style}>{panel.fieldConfig.defaults.noValue ?? "No data"}</div>;
  }
  return panel.type === "table" ? <Table {...(props as Props<TableOptions>)} /> : <Graph {...(props as Props<GraphOptions>)} />;
}
