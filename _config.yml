title: Isotropy and in-context learning
author: the isotropy-icl contributors, independently of the paper's authors
copyright: "2026"
only_build_toc_files: true

execute:
  execute_notebooks: "off" # papermill has already run them

# An address here, or in ISOTROPY_ICL_REPOSITORY, adds source and Colab links to each chapter.
repository:
  url: ""

bibtex_bibfiles: [references.bib]

latex:
  use_jupyterbook_latex: false

parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath]

sphinx:
  config:
    # Jupyter Book's own list includes sphinx_thebe, whose script fails on every page.
    extensions:
      - jupyter_book
      - myst_nb
      - sphinx.ext.autodoc
      - sphinx.ext.autosummary
      - sphinx.ext.mathjax
      - sphinx_book_theme
      - sphinx_comments
      - sphinx_copybutton
      - sphinx_design
      - sphinx_external_toc
      - sphinx-mathjax-offline
      - sphinxcontrib.bibtex
    autodoc_member_order: bysource
    autodoc_typehints: none
    autosummary_generate: false
    bibtex_cite_id: "{key}"
    bibtex_default_style: plain
    bibtex_reference_style: author_year
    html_context:
      default_mode: auto
    html_copy_source: false
    html_extra_path: [_extra]
    html_show_copyright: false
    html_theme_options:
      home_page_in_toc: true
      navbar_persistent: [] # the sidebar has a search box already
      search_bar_text: Search the book
      use_download_button: false
    myst_heading_anchors: 3
    nb_code_prompt_hide: Hide the code
    nb_code_prompt_show: Show the code
