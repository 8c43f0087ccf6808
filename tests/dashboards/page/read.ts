// Reads back what the browser has drawn.
import { colorManipulator } from "@grafana/data";

import type { DrawnPanel } from "../drawn";
import { theme } from "./data";

const RED = colorManipulator.hexToRgb(theme.visualization.getColorByName("red"));

function all(parent: ParentNode, selector: string): HTMLElement[] {
  return [...parent.querySelectorAll<HTMLElement>(selector)];
}

function isCut(cell: HTMLElement): boolean {
  const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
  const range = document.createRange();
  while (texts.nextNode()) {
    range.selectNode(texts.currentNode);
    const boxes = [cell, texts.currentNode.parentElement ?? cell].map((box) => box.getBoundingClientRect().right);
    if (range.getBoundingClientRect().right > Math.min(...boxes) + 1) return true;
  }
  return false;
}

export function readPanel(panel: HTMLElement): DrawnPanel {
  const { bottom } = panel.getBoundingClientRect();
  const columns = all(panel, "[role=columnheader]").map((header) => header.innerText.trim());
  const rows = all(panel, "[role=row]")
    .map((row) => all(row, "[role=gridcell]"))
    .filter((cells) => cells.length > 0 && cells[0].getBoundingClientRect().bottom <= bottom);
  return {
    title: panel.dataset.title ?? "",
    text: panel.innerText,
    bottom,
    hasRedText: all(panel, "*").some((element) => element.textContent && getComputedStyle(element).color === RED),
    scrollsSideways: all(panel, "[role=grid]").some((grid) => grid.scrollWidth > grid.clientWidth),
    cutCells: all(panel, "[role=gridcell], [role=columnheader]").filter(isCut).map((cell) => cell.innerText),
    rows: rows.map((cells) => Object.fromEntries(cells.map((cell, index) => [columns[index], cell.innerText.trim()]))),
  };
}
