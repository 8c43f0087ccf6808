// What the browser page is asked to draw, and what it reports back.

export interface View {
  dashboard: "fleet" | "node";
  /** The values of the variables `job` and `instance`. */
  job: string;
  instance: string;
  /** The time range, in seconds. */
  from: number;
  to: number;
}

export interface DrawnPanel {
  title: string;
  /** The text of the whole panel, including a stat's value and a graph's legend. */
  text: string;
  /** The distance from the top of the dashboard to the bottom of the panel, in pixels. */
  bottom: number;
  hasRedText: boolean;
  scrollsSideways: boolean;
  /** The table cells whose text does not fit. */
  cutCells: string[];
  /** The table rows that show without scrolling, as column name to text. */
  rows: Record<string, string>[];
}

declare global {
  function draw(view: View, dashboardJson: string): Promise<void>;
  function readPanels(): DrawnPanel[];
}
