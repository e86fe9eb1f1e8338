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
  - Generate text:
      - Text: text.md
      - Images and sound: images.md
      - Command line: cli.md
      - The server: server.md
      - Moving from transformers: from-transformers.md
      - Moving from vLLM: from-vllm.md
      - Generation configs: configs.md
      - Models: models.md
      - Weights in fewer bits: quantisation.md
      - Other models of transformers: bridge.md
      - Constraints: constraints.md
  - Work with tokens:
      - Concepts: concepts.md
      - Scores: scores.md
      - Search: search.md
      - Transforms: transforms.md
  - Do research:
      - Inside the model: inside.md
      - Training: training.md
      - Thinking, tools and rewards: agents.md
      - Evaluation: evaluation.md
      - Recipes: recipes.md
  - Go faster:
      - The engine: engine.md
      - Performance: performance.md
      - Prefixes: prefixes.md
      - Speculation: speculation.md
      - Scaling: scaling.md
  - Bring your own model:
      - A function: own-model/function.md
      - The protocol: own-model/protocol.md
      - Flax Linen: own-model/linen.md
  - Change jaxgen:
      - Architecture: architecture.md
      - Adding an architecture: adding-an-architecture.md
  - API reference:
      - Overview: api/index.md
      - jaxgen.decode: api/decode.md
      - jaxgen.transforms: api/transforms.md
      - jaxgen.models: api/models.md
      - jaxgen.text: api/text.md
      - jaxgen.constraints: api/constraints.md
      - jaxgen.testing: api/testing.md
      - jaxgen.server: api/server.md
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
