// The pictures to draw, and what each must show. node.py and pods.py have the jobs behind the figures.
import type { DrawnPanel, View } from "./drawn";

/** The height that a window of 1,440 by 900 pixels leaves below Grafana's own bars. */
export const FIRST_SCREEN = 780;

export interface Case {
  view: Omit<View, "from" | "to">;
  /** The panels that have red text. No other panel may have any. */
  red: string[];
  onFirstScreen?: string[];
  /** By panel: a pattern for its text, after the title. */
  text?: Record<string, RegExp>;
  /** By table: all the rows that show without scrolling, in order. Columns that are not named may hold anything. */
  rows?: Record<string, Record<string, string | RegExp>[]>;
}

const RISKS = "Limits at risk, soonest first";
const NODES = "Nodes, fullest first";
const POD = "vision/resnet-finetune-7d9f8b6c5-worker-12";
const NOTHING = /^within six hours\s+nothing$/;
const STORE = { State: "ok", Peak: "95%", User: "ben" };
const POD_ROWS: Case["rows"] = {
  [RISKS]: [
    { State: "running out", Limit: "memory", Of: POD, Culprit: POD, User: "1000", Process: "pt_data_worker" },
    { State: "leaking", Of: "slurm-81234" },
  ],
  "GPUs of workloads at risk": [
    { Busy: "97%", Workload: "job 81234", MIG: "-" },
    { Busy: "62%", Workload: POD, GPU: "0", MIG: "7" },
    { Busy: "58%", Workload: POD, GPU: "0", MIG: "8" },
  ],
  "Top leakers": [{ User: "1000", Workload: POD }],
};

export const CASES: Record<string, Case> = {
  "healthy-fleet": {
    view: { dashboard: "fleet", job: "shmwarden-healthy", instance: ".+" },
    red: [],
    text: { "Next to run out": NOTHING, "To blame": /^nobody$/ },
    rows: { [RISKS]: [STORE, { State: "loading", User: "54321" }], "Top leakers": [] },
  },
  "healthy-node": {
    view: { dashboard: "node", job: "shmwarden-healthy", instance: "gpu-01" },
    red: [],
    text: { "Next to run out": NOTHING, "Dry run: used again": /^0$/, "Freed by collection": /^Nothing was freed$/ },
    rows: { [RISKS]: [STORE] },
  },
  "no-data": {
    view: { dashboard: "fleet", job: "absent", instance: ".+" },
    red: [],
    text: { "Next to run out": /^no data$/, "To blame": /^$/, "Incidents, 1 h": /^no data$/, "Agents down": /^no data$/ },
  },
  "sick-fleet": {
    view: { dashboard: "fleet", job: "shmwarden-sick", instance: ".+" },
    red: ["Next to run out", "Fullest limit", "Incidents, 1 h", "Agents down", RISKS, NODES],
    onFirstScreen: ["Next to run out", "To blame", RISKS, "Top leakers", NODES],
    text: { "Next to run out": /^\/dev\/shm on gpu-11\s+\d+ (s|min)/, "To blame": /^train\.py, user ada$/ },
    rows: {
      [RISKS]: [
        { State: "full", Peak: "100%", Node: "gpu-13", User: "ben" },
        { State: "running out", Node: "gpu-11", Limit: "shm space", Process: "train.py" },
        { State: "leaking", Node: "gpu-11", Limit: "descriptors", Process: "train.py" },
        { State: "leaking", Node: "gpu-12", Limit: "descriptors", Process: "finetune.py" },
        STORE,
      ],
      // gpu-12 removes the files of dev and ada within seconds. The files of 54321 stay.
      "Top leakers": [
        { Leaked: "140 MiB", User: "dev" },
        { Leaked: "48 MiB", User: "54321" },
        { Leaked: "12 MiB", User: "ada" },
      ],
      [NODES]: [{ Node: "gpu-14", "Fullest limit": "agent down" }, { Node: "gpu-13" }, { Node: "gpu-11" }, { Node: "gpu-12" }],
      "Uncollected memory": [
        { Size: /^6\d/, User: "ben", Node: "gpu-13" },
        { Size: "40 MiB", User: "ben", Producer: "python-shm" },
      ],
      "Dry run: would have freed": [{ Size: "48 MiB", User: "54321" }],
      "Oversized mounts": [{ Size: "16 GiB", Peak: "0.1%", User: "cho" }],
    },
  },
  "sick-node": {
    view: { dashboard: "node", job: "shmwarden-sick", instance: "gpu-11" },
    red: ["Next to run out", RISKS],
    onFirstScreen: ["Next to run out", "To blame", RISKS],
    rows: {
      "Who left the orphans": [{ Size: "48 MiB", User: "54321" }],
      "Dry run: would have freed": [{ Size: "48 MiB", User: "54321", Producer: "torch" }],
    },
  },
  "enforcing-node": {
    view: { dashboard: "node", job: "shmwarden-sick", instance: "gpu-12" },
    red: [],
    text: { "Freed by collection": /^torch$/ },
  },
  "full-node": {
    view: { dashboard: "node", job: "shmwarden-sick", instance: "gpu-13" },
    red: ["Next to run out", "Fullest limit", "Incidents, 1 h", RISKS],
    text: { "Next to run out": /^\/dev\/shm on gpu-13\s+full$/, "To blame": /^files of user ben$/ },
  },
  "pods-fleet": {
    view: { dashboard: "fleet", job: "shmwarden-pods", instance: ".+" },
    red: ["Next to run out", RISKS, "Dry run: used again"],
    rows: { ...POD_ROWS, "Oversized mounts": [{ Size: "64 GiB", Workload: POD }] },
  },
  "pods-node": {
    view: { dashboard: "node", job: "shmwarden-pods", instance: ".+" },
    red: ["Next to run out", RISKS, "Dry run: used again"],
    text: { "Shared memory by workload": /^\S+worker-12 main\s+triton$/ },
    rows: POD_ROWS,
  },
};

export function* problemsOf(panels: DrawnPanel[], expected: Omit<Case, "view">): Generator<string> {
  const { red, onFirstScreen = [], text = {}, rows = {} } = expected;
  for (const title of [...red, ...onFirstScreen, ...Object.keys(text), ...Object.keys(rows)]) {
    if (!panels.some((panel) => panel.title === title)) yield `${title}: is missing`;
  }
  for (const { title, ...panel } of panels) {
    const body = panel.text.replace(title, "").trim();
    if (panel.scrollsSideways) yield `${title}: scrolls sideways`;
    if (panel.cutCells.length > 0) yield `${title}: cuts off ${panel.cutCells.join(", ")}`;
    if (panel.hasRedText !== red.includes(title)) yield `${title}: is ${panel.hasRedText ? "" : "not "}red`;
    if (onFirstScreen.includes(title) && panel.bottom > FIRST_SCREEN) yield `${title}: is not on the first screen`;
    if (title in text && !text[title].test(body)) yield `${title}: ${JSON.stringify(body)} does not match ${text[title]}`;
    if (title in rows && !rowsMatch(panel.rows, rows[title])) yield `${title}: shows ${JSON.stringify(panel.rows)}`;
    for (const id of panel.rows.flatMap((row) => [row.User ?? "", row.PID ?? ""])) {
      if (/^\d.*[ ,.]/.test(id)) yield `${title}: formats an id as the number ${id}`;
    }
  }
}

function rowsMatch(drawn: DrawnPanel["rows"], expected: Record<string, string | RegExp>[]): boolean {
  const matches = (text: string, wanted: string | RegExp) => (typeof wanted === "string" ? text === wanted : wanted.test(text));
  return (
    drawn.length === expected.length &&
    expected.every((row, index) => Object.entries(row).every(([column, wanted]) => matches(drawn[index][column], wanted)))
  );
}
