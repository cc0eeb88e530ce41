# A name under notebooks/ is a notebook. Any other is a page in book/.
format: jb-book
root: index
parts:
  - caption: The main results
    chapters:
      - file: notebooks/setting
      - file: notebooks/theorem_5
      - file: notebooks/theorem_6
      - file: notebooks/error_exponents
  - caption: The proofs
    chapters:
      - file: notebooks/implicit_bias
      - file: notebooks/haar_concentration
      - file: notebooks/inside_max_margin
      - file: notebooks/sample_complexity
  - caption: The experiments
    chapters:
      - file: notebooks/softmax_transformers
      - file: notebooks/what_attention_learns
      - file: notebooks/language_models
      - file: notebooks/planted
  - caption: Going further
    chapters:
      - file: notebooks/real_embeddings
      - file: related-work
  - caption: Verdicts
    chapters:
      - file: claims
      - file: corrections
  - caption: Manual
    chapters:
      - file: manual/notebooks
      - file: manual/runs
      - file: manual/gpu
      - file: manual/checkpoints
      - file: manual/own-models
      - file: manual/own-model-and-words
      - file: manual/planted
      - file: manual/own-embeddings
      - file: manual/command-line
      - file: manual/library
      - file: manual/toolkit
      - file: manual/records
      - file: manual/limits
      - file: manual/benchmarks
      - file: manual/ci
      - file: manual/add-a-chapter
      - file: manual/source-map
      - file: status
