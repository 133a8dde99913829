name: frugan
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.15  # Some dependencies have no wheel for the newest Python.
  - cxx-compiler  # The compiled step builds C++ on a CPU.
  - pip
  - pip:
      - -e .
