/** The messages of `data/media.py`. */

export interface HistogramContent {
  type: "histogram";
  counts: number[];
  edges: number[];
  nonFiniteCount: number;
}

type MediaContent =
  { type: "image"; base64: string } | { type: "text" | "message"; text: string } | HistogramContent;

export interface MediaCard {
  label: string;
  color: string;
  step: number;
  content: MediaContent;
}

export interface MediaSelection {
  isOpen: boolean;
  /** Null follows the latest step. */
  step: number | null;
  /** Null shows all ranks. */
  rank: number | null;
}

/** What was logged under one name, at the selected step. */
export interface MediaSection {
  name: string;
  selection: MediaSelection;
  steps: number[];
  ranks: number[];
  cards: MediaCard[];
  /** Includes the cards that were omitted from `cards`. */
  cardCount: number;
}

export interface Artifact {
  run: string;
  name: string;
  size: number;
  step: number | null;
}

export interface MediaUpdate {
  names: string[];
  /** Only those that have changed. */
  sections: MediaSection[];
  artifacts: Artifact[];
}
