# The Jupyter server's environment. repo2docker supports no Python after 3.14, so postBuild creates
# the kernel's from kernel.yml.
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - jupyterlab>=4.7
      - ipywidgets>=8.1
      - anywidget>=0.11
