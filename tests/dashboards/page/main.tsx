// Lays a dashboard's panels out on Grafana's grid.
import { type DataFrame, ThemeContext } from "@grafana/data";
import { GlobalStyles, PanelChrome } from "@grafana/ui";
import { flushSync } from "react-dom";
import { createRoot } from "react-dom/client";

import type { View } from "../drawn";
import { loadFrames, type Panel, theme } from "./data";
import { PanelBody } from "./panels";
import { readPanel } from "./read";

// Grafana's own measures, in pixels.
const [MARGIN, GAP, ROW_HEIGHT] = [16, 8, 38];
const COLUMNS = 24;

function GridItem({ panel, frames, view }: { panel: Panel; frames: DataFrame[]; view: View }) {
  const column = (innerWidth - 2 * MARGIN + GAP) / COLUMNS;
  const { x, y, w, h } = panel.gridPos;
  const size = { width: Math.round(w * column - GAP), height: h * ROW_HEIGHT - GAP };
  const style = { position: "absolute", left: MARGIN + x * column, top: MARGIN + y * ROW_HEIGHT, ...size } as const;
  if (panel.type === "row") return <h5 style={{ ...style, padding: 4 }}>{panel.title}</h5>;
  return (
    <div data-title={panel.title} style={style}>
      <PanelChrome title={panel.title} {...size}>
        {(width: number, height: number) => <PanelBody {...{ panel, frames, view, width, height }} />}
      </PanelChrome>
    </div>
  );
}

globalThis.draw = async (view, dashboardJson) => {
  const panels: Panel[] = JSON.parse(dashboardJson).panels;
  const frames = await Promise.all(panels.map((panel) => loadFrames(panel, view)));
  const root = createRoot(document.body.appendChild(document.createElement("div")));
  flushSync(() =>
    root.render(
      <ThemeContext.Provider value={theme}>
        <GlobalStyles />
        {panels.map((panel, index) => (
          <GridItem key={panel.id} panel={panel} frames={frames[index]} view={view} />
        ))}
      </ThemeContext.Provider>,
    ),
  );
};

globalThis.readPanels = () => [...document.querySelectorAll<HTMLElement>("[data-title]")].map(readPanel);
