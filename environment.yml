name: frugan
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - cxx-compiler  # The compiled step builds C++ on a CPU.
  - pip
  - pip:
      - -e .
