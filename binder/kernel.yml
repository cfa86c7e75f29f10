# The environment of the kernel and the ranks. postBuild installs the rest with pip.
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - mpich>=5
  # To build the core and bundle the charts.
  - cxx-compiler
  - cmake
  - ninja
  - nodejs>=26
