/** The exported page. It answers the view's requests from the data that `dashboard/page.py` embeds. */

import type { Change, Charts, SelectedRun } from "../dashboard/types";
import { DashboardView } from "../dashboard/view";
import type { Artifact, MediaCard, MediaSection, MediaSelection } from "../media/types";
import type { TableUpdate } from "../table/types";

/** The charts of all runs, of their groups, or of one run. */
interface Scene {
  charts: Charts;
  base64: string;
  selection: SelectedRun[];
}

interface PageData {
  table: TableUpdate;
  scene: Scene;
  groupedScene: Scene | null;
  isGrouped: boolean;
  scenesByRunId: Record<string, Scene>;
  media: (MediaCard & { name: string; runId: string; rank: number })[];
  artifacts: (Artifact & { runId: string })[];
}

const OPEN_SECTION_COUNT = 4;

const compressed = Uint8Array.fromBase64(document.getElementById("data")?.textContent ?? "");
const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"));
const page: PageData = await new Response(stream).json();
const noData = new DataView(new ArrayBuffer(0));
const mediaSelections = new Map<string, MediaSelection>();
let selectedIds = new Set(page.table.ids);
let isGrouped = page.isGrouped;
let shownScene: Scene | null = null;

const view = new DashboardView(document.querySelector("main") as HTMLElement, {
  onChange: applyChange,
  requestMedia: (name, selection) => {
    mediaSelections.set(name, selection);
    showMedia(name);
  },
});
view.applyUpdate({ table: page.table }, noData);
showSelection();

function applyChange({ runs, groupBy }: Change): void {
  if (!runs && groupBy === undefined) return;
  const previousIds = selectedIds;
  selectedIds = new Set(runs ?? selectedIds);
  isGrouped = Boolean(groupBy ?? isGrouped);
  if (isGrouped && page.groupedScene) {
    // A group's mean is that of all its runs, so they are selected together.
    const groups = Map.groupBy(page.groupedScene.selection, (run) => run.label);
    for (const members of groups.values()) {
      const ids = new Set(members.map((run) => run.id));
      const isToggledOff =
        previousIds.difference(selectedIds).size === 1 &&
        ids.isSubsetOf(previousIds) &&
        !ids.isSubsetOf(selectedIds);
      const isSelected = !isToggledOff && !ids.isDisjointFrom(selectedIds);
      selectedIds = isSelected ? selectedIds.union(ids) : selectedIds.difference(ids);
    }
  }
  showSelection();
}

function showSelection(): void {
  const [firstId = ""] = selectedIds;
  const singleScene = selectedIds.size === 1 ? page.scenesByRunId[firstId] : null;
  const scene = singleScene ?? ((isGrouped && page.groupedScene) || page.scene);
  const selection = scene.selection.filter((run) => selectedIds.has(run.id));
  const groupBy = page.groupedScene ? { options: [], value: isGrouped ? [] : null } : undefined;
  view.applyUpdate({ choices: { selection, groupBy } }, noData);
  if (scene !== shownScene) {
    shownScene = scene;
    const data = new DataView(Uint8Array.fromBase64(scene.base64).buffer);
    view.applyUpdate({ charts: scene.charts }, data);
  }
  const hiddenRuns = scene.selection.filter((run) => !selectedIds.has(run.id));
  view.grid.setHiddenLabels(hiddenRuns.map((run) => run.label));
  showMedia();
}

function showMedia(changedName?: string): void {
  const cards = page.media.filter((card) => selectedIds.has(card.runId));
  const cardsByName = Map.groupBy(cards, (card) => card.name);
  const names = [...cardsByName.keys()];
  const sections = [...cardsByName]
    .map(([name, all], index) => buildSection(name, all, index < OPEN_SECTION_COUNT))
    .filter(({ name }) => name === (changedName ?? name));
  const artifacts = page.artifacts.filter((artifact) => selectedIds.has(artifact.runId));
  view.applyUpdate({ media: { names, sections, artifacts } }, noData);
}

/** Each rank of each run shows what it logged at its last step up to the selected one. */
function buildSection(name: string, allCards: PageData["media"], isOpen: boolean): MediaSection {
  const listSorted = (values: number[]) => [...new Set(values)].sort((left, right) => left - right);
  const selection = mediaSelections.get(name) ?? { isOpen, step: null, rank: null };
  const ranks = listSorted(allCards.map((card) => card.rank));
  const chosenRank = ranks.find((rank) => rank === selection.rank);
  const rankCards = allCards.filter(({ rank }) => rank === (chosenRank ?? rank));
  const earlierCards = rankCards.filter(({ step }) => step <= (selection.step ?? step));
  const cards = [...Map.groupBy(earlierCards, (card) => card.label).values()].flatMap((series) => {
    const lastStep = series.reduce((max, card) => Math.max(max, card.step), -Infinity);
    return series.filter((card) => card.step === lastStep);
  });
  const steps = listSorted(rankCards.map((card) => card.step));
  return { name, selection, steps, ranks, cards, cardCount: cards.length };
}
