"""Images, histograms and text, and the files that hold them and a run's artifacts."""
