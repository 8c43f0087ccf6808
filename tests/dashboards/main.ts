// Draws each case in Chromium, saves its picture and checks it. fleets.py runs this beside Prometheus.
//
// Usage, in this folder: node main.mjs OUTPUT_FOLDER
import { readFileSync } from "node:fs";
import { type Browser, chromium, type Route } from "playwright-core";

import { type Case, CASES, FIRST_SCREEN, problemsOf } from "./cases";

const WIDTH = 1440;
const output = process.argv[2];
const range: { from: number; to: number } = JSON.parse(process.env.TIME_RANGE ?? "");

/** Answers every request of the page, so that none leaves the browser. */
async function serve(route: Route): Promise<void> {
  const { pathname, search } = new URL(route.request().url());
  const icon = pathname.match(/\/img\/icons\/.*/);
  if (pathname.startsWith("/api/")) {
    const answer = await fetch(`http://127.0.0.1:9090${pathname}${search}`);
    return route.fulfill({ status: answer.status, body: await answer.text() });
  }
  if (icon) return route.fulfill({ path: `node_modules/@grafana/ui/dist/public${icon[0]}` });
  if (pathname.startsWith("/page.")) return route.fulfill({ path: `${output}/build${pathname}` });
  if (pathname !== "/") return route.abort();
  const head = `<!doctype html><html style="overflow: hidden"><meta charset="utf-8"><link rel="stylesheet" href="/page.css"><script src="/page.js"></script>`;
  return route.fulfill({ contentType: "text/html", body: head });
}

async function drawCase(browser: Browser, name: string, { view, ...expected }: Case): Promise<string[]> {
  const json = readFileSync(`../../dashboards/${view.dashboard}.json`, "utf8");
  const errors: string[] = [];
  const page = await browser.newPage({ viewport: { width: WIDTH, height: FIRST_SCREEN } });
  page.on("pageerror", (error) => errors.push(error.stack ?? error.message));
  await page.clock.setSystemTime(range.to * 1000);
  await page.route("**", serve);
  await page.goto("http://127.0.0.1/");
  await page.evaluate(([view, json]) => draw(view, json), [{ ...view, ...range }, json] as const);
  const height = await page.evaluate(() => Math.max(0, ...readPanels().map((panel) => panel.bottom)) + 16);
  await page.setViewportSize({ width: WIDTH, height });
  await page.waitForLoadState("networkidle");
  await page.screenshot({ path: `${output}/${name}.png` });
  const panels = await page.evaluate(() => readPanels());
  const firstScreen = Math.max(0, ...panels.map((panel) => panel.bottom).filter((bottom) => bottom <= FIRST_SCREEN)) + 8;
  await page.screenshot({ path: `${output}/${name}-first-screen.png`, clip: { x: 0, y: 0, width: WIDTH, height: firstScreen } });
  await page.close();
  return [...errors, ...problemsOf(panels, expected)];
}

// Playwright hides scroll bars by default, which would leave tables more room than they have.
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, ignoreDefaultArgs: ["--hide-scrollbars"] });
for (const [name, drawing] of Object.entries(CASES)) {
  const problems = await drawCase(browser, name, drawing);
  console.log(`${problems.length > 0 ? "FAILED" : "ok    "} ${output}/${name}.png`);
  problems.forEach((problem) => console.log(`    ${problem}`));
  if (problems.length > 0) process.exitCode = 1;
}
await browser.close();
