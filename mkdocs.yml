site_name: jaxgen
site_description: Functional decoding for JAX

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  navigation_depth: 2

nav:
  - Home: index.md
  - Guide:
      - Concepts: concepts.md
      - Moving from transformers: from-transformers.md
      - Text: text.md
      - Command line: cli.md
      - Scores: scores.md
      - Search: search.md
      - Transforms: transforms.md
      - Generation configs: configs.md
      - Constraints: constraints.md
      - Models: models.md
  - Your own model:
      - A function: own-model/function.md
      - The protocol: own-model/protocol.md
      - Flax Linen: own-model/linen.md
      - Adding an architecture: adding-an-architecture.md
  - Speed and scale:
      - Performance: performance.md
      - Prefixes: prefixes.md
      - Speculation: speculation.md
      - Scaling: scaling.md
  - Research:
      - Inside the model: inside.md
      - Recipes: recipes.md
      - Training: training.md
      - Evaluation: evaluation.md
  - Architecture: architecture.md
  - API reference:
      - Overview: api/index.md
      - jaxgen.decode: api/decode.md
      - jaxgen.transforms: api/transforms.md
      - jaxgen.models: api/models.md
      - jaxgen.text: api/text.md
      - jaxgen.constraints: api/constraints.md
      - jaxgen.testing: api/testing.md
      - jaxgen.harness: api/harness.md

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            # A module's page lists its __all__, so a new public name appears by itself.
            filters: public
            extensions: [docs/api/signatures.py]
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 88
