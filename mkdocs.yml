# `make docs` builds this into build/site. The site works from disk, and fetches nothing.
site_name: fewsync
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
watch: [README.md, src]
exclude_docs: "*.py"
not_in_nav: /repository/

validation:
  omitted_files: info
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# A page that is not listed joins the end of the manual, and docs/hooks.py adds the reference.
nav:
  - Home: index.md
  - Manual:
      - installing.md
      - tutorial.md
      - simulating.md
      - algorithms.md
      - comparing.md
      - reports.md
      - data.md
      - tables.md
      - predicting.md
      - hospitals.md
      - secure-sums.md
      - privacy.md
      - robustness.md
      - personalisation.md
      - lora.md
      - distributed.md
      - failures.md
      - huggingface.md
      - flower.md
      - performance.md
      - papers.md
      - analyses.md
      - architecture.md
      - compiler.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight, toc.follow]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

extra:
  # docs/hooks.py writes it. Without a script of this name, the offline plugin links to one on the web.
  polyfills: [search/iframe-worker.js]

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            extensions: [docs/declared.py]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
